#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "preheat/capture/device_scope.hpp"
#include "preheat/capture/tensor_group.hpp"
#include "preheat/device/phase_context.hpp"
#include "preheat/plan/step_schedule.hpp"

namespace preheat {

/// "the tp group of rank 0", after the group's first rank.
std::string group_name(Axis axis, const std::vector<int>& members);

/// A rank's group on each axis.
class AxisGroups {
 public:
  /// Collective over the world. `before_call` is as for TensorGroup.
  AxisGroups(const Cluster& cluster, Device& device, const std::function<void()>& before_call = {});

  const std::vector<TensorGroup>& all() const { return groups_; }
  const TensorGroup& of(Axis axis) const { return groups_.at(static_cast<size_t>(axis)); }

  /// Waits for the device with a deadline, which reading a tensor on the host would not have. Unlike
  /// TensorGroup::finish, this does not count as flushing a deferred gather.
  void wait() const;

 private:
  std::vector<std::shared_ptr<Collectives>> connections_;
  std::vector<TensorGroup> groups_;
};

/// What is behind a TrainingRank.
struct RankParts {
  /// Collective over the world. The config must have a `capture` section.
  RankParts(const PhaseContext& context, std::function<void()> renew);

  const Cluster& cluster;
  Journal& journal;
  /// Gives the next waits their full time. It does nothing in a phase, which has one deadline for all of them.
  std::function<void()> renew_deadline;
  StepSchedule schedule;
  at::Device device;
  DeviceScope scope;
  AxisGroups groups;
};

}  // namespace preheat
