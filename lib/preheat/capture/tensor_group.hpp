#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "preheat/cluster/reduction.hpp"

namespace preheat {

class Collectives;

/// A send to, or a receive from, one rank of a group.
struct TensorTransfer {
  at::Tensor tensor;
  int peer = 0;
};

/// Collectives on contiguous tensors of float, bfloat16, double, int64 or uint8, which a graph can capture. A call may
/// return before its work is done, but the device's later work sees its result. Autograd sees none of them. Copies
/// share the connection, and a graph keeps it alive.
class TensorGroup {
 public:
  /// `name` must be the same on all members and differ between groups: "the tp group of rank 0". `before_call` runs
  /// before anything that may wait for a peer. A trainer gets its groups from TrainingRank instead.
  TensorGroup(std::string name, std::shared_ptr<Collectives> collectives, std::function<void()> before_call = {});

  int rank() const;
  int size() const;

  void all_reduce(const at::Tensor& values, Reduction reduction = Reduction::sum) const;
  /// `whole` holds size() parts, by rank.
  void all_gather(const at::Tensor& part, const at::Tensor& whole) const;
  /// Sums `whole` over the ranks, and gives each its own part.
  void reduce_scatter(const at::Tensor& whole, const at::Tensor& part) const;
  /// Starts all the transfers together.
  void exchange(const std::vector<TensorTransfer>& sends, const std::vector<TensorTransfer>& receives) const;

  /// A deferred all-gather: it is in flight, and both tensors are its own, until finish(). No graph can hold one.
  void start_all_gather(const at::Tensor& part, const at::Tensor& whole) const;
  /// Waits until nothing is in flight. That is a host sync, so it throws CaptureError in a capture.
  void finish() const;
  /// The first deferred gather since the last finish(), in words.
  std::optional<std::string> gather_in_flight() const;

 private:
  struct Link;

  std::shared_ptr<Link> link_;
};

}  // namespace preheat
