#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>

namespace preheat {

using NamedTensors = std::map<std::string, at::Tensor>;

/// A hash of the tensor's bytes: equal for tensors that are bit-equal.
uint64_t digest(const at::Tensor& tensor);

/// Whether the tensor has no NaN and no infinity.
bool all_finite(const at::Tensor& tensor);

/// The state of a device's default generator at one moment.
class RandomState {
 public:
  explicit RandomState(at::Device device);
  void restore() const;
  uint64_t digest() const { return preheat::digest(state_); }

 private:
  at::Device device_;
  at::Tensor state_;
};

/// A copy, in host memory, of some tensors and of the random state. It does not keep the tensors themselves alive.
class StateSnapshot {
 public:
  StateSnapshot(const NamedTensors& state, at::Device device);
  /// Writes the values back, in place, into the tensors that have those names now.
  void restore(const NamedTensors& state) const;

 private:
  NamedTensors values_;
  RandomState random_;
};

/// Enough about a state to tell whether another is bit-equal to it, at no cost in memory.
using StateDigest = std::map<std::string, uint64_t>;

/// Includes the random state.
StateDigest digest(const NamedTensors& state, at::Device device);
/// What differs, such as "head, layers.0.q and 7 more"; empty if nothing does.
std::string differing_parts(const StateDigest& one, const StateDigest& other);

}  // namespace preheat
