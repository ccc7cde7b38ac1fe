#include "preheat/capture/rank_parts.hpp"

#include <fmt/format.h>

namespace preheat {

std::string group_name(Axis axis, const std::vector<int>& members) {
  return fmt::format("the {} group of rank {}", name(axis), members.front());
}

AxisGroups::AxisGroups(const Cluster& cluster, Device& device, const std::function<void()>& before_call) {
  for (const Axis axis : kAxes) {
    connections_.push_back(device.connect_all(cluster.group(axis)));
    groups_.emplace_back(group_name(axis, cluster.grid().group(cluster.rank(), axis)), connections_.back(),
                         before_call);
  }
}

void AxisGroups::wait() const {
  for (const std::shared_ptr<Collectives>& connection : connections_) connection->finish();
}

RankParts::RankParts(const PhaseContext& context, std::function<void()> renew)
    : cluster(context.cluster),
      journal(context.journal),
      renew_deadline(std::move(renew)),
      schedule(context.config.capture.value(), context.config.batch.value_or(BatchConfig()),
               cluster.grid().size(Axis::dp)),
      device(context.device.name()),
      scope(device, context.device.stream()),
      groups(cluster, context.device, renew_deadline) {}

}  // namespace preheat
