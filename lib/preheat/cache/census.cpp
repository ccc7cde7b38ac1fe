#include "preheat/cache/census.hpp"

namespace preheat {
namespace {

/// More builds than this are not announced by all nodes at once.
constexpr int64_t kLargestGather = 20'000;

Build build_of(const LocalEntry& local) {
  return {.name = digest_of(local.entry.name),
          .content = local.entry.digest(),
          .size = local.entry.size(),
          .rewritable = local.rewritable(),
          .modified = local.standing == Standing::vouched ? local.entry.modified() : 0};
}

std::string announce(const std::vector<Build>& builds) {
  ByteWriter out;
  for (const Build& build : builds) {
    out.digest(build.name);
    out.digest(build.content);
    out.number(build.size);
    out.number(build.rewritable ? 1 : 0);
    out.word(static_cast<uint64_t>(build.modified));
  }
  return std::move(out.bytes);
}

}  // namespace

Census::Census(const Communicator& group, const Survey& survey) {
  std::vector<Build> news;
  for (const auto& [name, local] : survey) {
    if (!local.usable()) continue;
    news.push_back(build_of(local));
    own_.emplace(news.back().name, &local);
  }
  // Nodes mostly hold the same entries. Letting the one with most to tell speak first leaves the others little to
  // add, so the messages grow with the entries and not with entries times nodes.
  while (group.all_reduce(std::ssize(news), Reduction::sum) > kLargestGather) {
    const int64_t most = group.all_reduce(std::ssize(news), Reduction::max);
    const auto speaker =
        static_cast<int>(group.all_reduce(std::ssize(news) == most ? group.rank() : group.size(), Reduction::min));
    take_in(group.broadcast(group.rank() == speaker ? announce(news) : "", speaker), speaker);
    std::erase_if(news, [&](const Build& build) { return !is_news(build); });
  }
  const std::vector<std::string> announcements = group.all_gather(announce(news));
  for (int rank = 0; rank < group.size(); ++rank) take_in(announcements[rank], rank);
}

bool Census::is_news(const Build& build) const {
  const auto known = indices_.find(build.name);
  return known == indices_.end() || build.supersedes(builds_[known->second].content, builds_[known->second].modified);
}

void Census::take_in(const std::string& announcement, int sender) {
  for (ByteReader in(announcement); !in.done();) {
    const Build build{.name = in.digest(),
                      .content = in.digest(),
                      .size = in.number(),
                      .rewritable = in.number() != 0,
                      .modified = static_cast<int64_t>(in.word())};
    if (!is_news(build)) continue;
    const size_t index = indices_.try_emplace(build.name, builds_.size()).first->second;
    builds_.resize(indices_.size());
    offers_.resize(indices_.size());
    builds_[index] = build;
    offers_[index] = {.sender = sender, .size = build.size};
  }
}

bool Census::lacks(const Build& build) const {
  const auto found = own_.find(build.name);
  if (found == own_.end()) return true;
  const Build held = build_of(*found->second);
  return build.supersedes(held.content, held.modified);
}

bool Census::send(size_t index, EntrySink& sink) {
  const LocalEntry& local = *own_.at(builds_.at(index).name);
  return reader_.send(local.entry, local.place(), sink);
}

}  // namespace preheat
