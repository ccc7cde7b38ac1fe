#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "preheat/capture/state_snapshot.hpp"
#include "preheat/stage/sharded_block.hpp"

namespace preheat {

/// AdamW with its rate and its step count in tensors. LibTorch's own keeps them on the host, where a graph would freeze
/// them.
class AdamW {
 public:
  AdamW(std::vector<ShardedWeight> weights, at::Device device);

  /// Takes effect in graphs too, if it is called outside them.
  void set_rate(double rate);
  /// Updates the weights from their gradients.
  void step();
  /// The rate, the count and the moments.
  NamedTensors state() const;

 private:
  std::vector<ShardedWeight> weights_;
  std::vector<at::Tensor> means_;
  std::vector<at::Tensor> variances_;
  at::Tensor rate_;
  at::Tensor steps_;
};

}  // namespace preheat
