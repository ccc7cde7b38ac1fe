#include "preheat/capture/warmup.hpp"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "preheat/capture/traffic_review.hpp"

namespace preheat {

void Warmup::vote(const std::string& check, const std::optional<Symptom>& symptom) const {
  rank.renew_deadline();
  const std::optional<Cause> cause = agree_on_cause(rank.cluster.world(), rank.journal, check, symptom);
  if (!cause) return;
  throw WarmupFailure(fmt::format("rank {} on {} failed the check '{}': {}", cause->rank,
                                  rank.cluster.hosts().at(cause->rank), check, cause->detail),
                      cause->rank);
}

void Warmup::vote_on_calls(const Traffic& traffic) const {
  rank.renew_deadline();
  const auto review = [this](const std::vector<Traffic>& by_rank) {
    GroupMembers groups;
    for (const Axis axis : kAxes) {
      for (const std::vector<int>& members : rank.cluster.grid().groups(axis))
        groups[group_name(axis, members)] = members;
    }
    return conflicting_calls(by_rank, groups);
  };
  const std::optional<std::string> conflict = review_traffic(rank.cluster.world(), traffic, review);
  vote(kCollectivesCheck, conflict ? std::optional(Symptom{*conflict}) : std::nullopt);
}

void Warmup::flush() const {
  if (training.flush) training.flush();
  rank.renew_deadline();
  rank.groups.wait();
}

void Warmup::run_step(const Step& step, const GraphTable::Runner& runner) const {
  table.runner = runner;
  const auto end_step = c10::make_scope_exit([this] { table.runner = nullptr; });
  training.step(step);
  flush();
}

StateDigest Warmup::state() const {
  rank.renew_deadline();
  rank.groups.wait();
  return digest(training.state(), rank.device);
}

}  // namespace preheat
