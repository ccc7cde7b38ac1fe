#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "preheat/capture/graph.hpp"
#include "preheat/capture/traffic_log.hpp"
#include "preheat/device/collectives.hpp"

namespace preheat {

/// A send to, or a receive from, one rank of a group.
struct TensorTransfer {
  at::Tensor tensor;
  int peer = 0;
};

/// Collectives on contiguous tensors, which a Graph can capture and a TrafficLog can watch. Autograd sees none of
/// them. Copies share the connection, and a graph keeps it alive.
class TensorGroup {
 public:
  /// `name` must be the same on all members and differ between groups: "the tp group of rank 0".
  TensorGroup(std::string name, std::shared_ptr<Collectives> collectives);

  int rank() const { return collectives_->rank(); }
  int size() const { return collectives_->size(); }

  void all_reduce(const at::Tensor& values, Reduction reduction = Reduction::sum) const;
  /// `whole` holds size() parts, by rank.
  void all_gather(const at::Tensor& part, const at::Tensor& whole) const;
  /// Sums `whole` over the ranks, and gives each its own part.
  void reduce_scatter(const at::Tensor& whole, const at::Tensor& part) const;
  /// Starts all the transfers together.
  void exchange(const std::vector<TensorTransfer>& sends, const std::vector<TensorTransfer>& receives) const;
  /// Waits until nothing is in flight. That is a host sync, so it throws CaptureError in a capture.
  void finish() const;

 private:
  TrafficLeg leg(const std::string& operation, const at::Tensor& tensor, TrafficLeg::Role role) const;
  void start(TrafficCall call, OutsideWork work) const;

  std::string name_;
  std::shared_ptr<Collectives> collectives_;
};

}  // namespace preheat
