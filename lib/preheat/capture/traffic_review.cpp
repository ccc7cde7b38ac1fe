#include "preheat/capture/traffic_review.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "preheat/capture/blame.hpp"

namespace preheat {
namespace {

struct Party {
  int rank;
  size_t call;
  const TrafficLeg* leg;
};

using Meeting = std::vector<Party>;

/// Every rank's legs, matched up by their channel and their turn on it.
struct Meetings {
  explicit Meetings(const std::vector<Traffic>& by_rank) : of_call(by_rank.size()) {
    for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
      std::map<std::string_view, size_t> turns;
      for (size_t call = 0; call < by_rank[rank].size(); ++call) {
        std::vector<const Meeting*>& joined = of_call[rank].emplace_back();
        for (const TrafficLeg& leg : by_rank[rank][call]) {
          Meeting& meeting = all[{leg.channel, turns[leg.channel]++}];
          meeting.push_back({rank, call, &leg});
          joined.push_back(&meeting);
        }
      }
    }
  }

  std::map<std::pair<std::string_view, size_t>, Meeting> all;
  std::vector<std::vector<std::vector<const Meeting*>>> of_call;  ///< By rank, call and leg.
};

std::string describe(const Party& party) {
  return fmt::format("call {}, {} in {},", party.call + 1, party.leg->operation, party.leg->channel);
}

RankProblems disagreement(const Meeting& meeting) {
  std::vector<std::string> operations;
  for (const Party& party : meeting) operations.push_back(party.leg->operation);
  RankProblems problems;
  for (const size_t odd : odd_ones_out(operations)) {
    const auto other =
        std::ranges::find_if(meeting, [&](const Party& p) { return p.leg->operation != operations[odd]; });
    problems[meeting[odd].rank] =
        fmt::format("{} meets {} on rank {}", describe(meeting[odd]), other->leg->operation, other->rank);
  }
  return problems;
}

RankProblems damage(const Meeting& meeting) {
  RankProblems problems;
  if (meeting.front().leg->role == TrafficLeg::Role::same_result) {
    std::vector<std::string> results;
    for (const Party& party : meeting) results.push_back(std::to_string(party.leg->received));
    const std::vector<size_t> odd = odd_ones_out(results);
    const auto untouched = [&](size_t i) { return meeting[i].leg->received == meeting[i].leg->sent; };
    const bool dropped = std::ranges::any_of(odd, untouched);  // this breaks a tie
    for (const size_t i : odd) {
      if (dropped && !untouched(i)) continue;
      problems[meeting[i].rank] =
          describe(meeting[i]) + (dropped ? " left this rank's values unreduced" : " gave this rank another result");
    }
  }
  for (const Party& receiver : meeting) {
    for (const Party& sender : meeting) {
      if (receiver.leg->role != TrafficLeg::Role::receiver) break;
      if (sender.leg->role == TrafficLeg::Role::sender && sender.leg->sent != receiver.leg->received) {
        problems[receiver.rank] = fmt::format("{} did not deliver what rank {} sent", describe(receiver), sender.rank);
      }
    }
  }
  return problems;
}

}  // namespace

RankProblems conflicting_calls(const std::vector<Traffic>& by_rank) {
  const Meetings meetings(by_rank);
  std::vector<size_t> next(by_rank.size());
  const auto arrived = [&](const Meeting* meeting) {
    return std::ssize(*meeting) == meeting->front().leg->parties &&
           std::ranges::all_of(*meeting, [&](const Party& party) { return next[party.rank] >= party.call; });
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (size_t rank = 0; rank < next.size(); ++rank) {
      const auto& calls = meetings.of_call[rank];
      for (; next[rank] < calls.size() && std::ranges::all_of(calls[next[rank]], arrived); ++next[rank]) {
        for (const Meeting* meeting : calls[next[rank]]) {
          if (meeting->front().rank != static_cast<int>(rank)) continue;  // one party looks for all
          if (RankProblems problems = disagreement(*meeting); !problems.empty()) return problems;
        }
        moved = true;
      }
    }
  }
  RankProblems unanswered;
  RankProblems deadlocked;
  for (int rank = 0; rank < std::ssize(next); ++rank) {
    if (next[rank] == by_rank[rank].size()) continue;
    for (const Meeting* meeting : meetings.of_call[rank][next[rank]]) {
      const Party& own = *std::ranges::find(*meeting, rank, &Party::rank);
      if (std::ssize(*meeting) != own.leg->parties) {
        unanswered[rank] =
            fmt::format("{} is made by {} of its {} ranks", describe(own), meeting->size(), own.leg->parties);
      } else if (!arrived(meeting)) {
        deadlocked[rank] = describe(own) + " would wait for ranks that order their calls differently";
      }
    }
  }
  return unanswered.empty() ? deadlocked : unanswered;
}

RankProblems damaged_results(const std::vector<Traffic>& by_rank) {
  const Meetings meetings(by_rank);
  RankProblems found;
  // A meeting that singles out some of its parties is better evidence than one that implicates them all.
  RankProblems tied;
  for (const auto& [turn, meeting] : meetings.all) {
    RankProblems problems = damage(meeting);
    (problems.size() < meeting.size() ? found : tied).merge(problems);
  }
  return found.empty() ? tied : found;
}

std::optional<std::string> review_traffic(const Communicator& world, const Traffic& traffic,
                                          const std::function<RankProblems(const std::vector<Traffic>&)>& review) {
  std::vector<Traffic> by_rank;
  for (const std::string& bytes : world.gather(encode_traffic(traffic), 0)) by_rank.push_back(decode_traffic(bytes));
  const std::string verdict = world.broadcast(world.rank() == 0 ? nlohmann::json(review(by_rank)).dump() : "", 0);
  const auto problems = nlohmann::json::parse(verdict).get<RankProblems>();
  const auto own = problems.find(world.rank());
  return own == problems.end() ? std::nullopt : std::optional(own->second);
}

}  // namespace preheat
