#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "preheat/device/device.hpp"

namespace preheat {

/// What `rank` sends at `position`. The values are small whole numbers, so that their sums are exact in any order for
/// up to 65,536 ranks, and they have no short period, so that a misplaced block shows.
class Pattern {
 public:
  explicit Pattern(int ranks) {
    for (int rank = 0; rank < ranks; ++rank) sum_of_ranks_ += of_rank(rank);
    ranks_ = static_cast<float>(ranks);
  }

  static float sent(int rank, size_t position) { return of_rank(rank) + of_position(position); }
  /// The sum of what all ranks send at `position`.
  float sum(size_t position) const { return sum_of_ranks_ + ranks_ * of_position(position); }

 private:
  static float of_rank(int rank) { return static_cast<float>(1 + rank % 127); }
  static float of_position(size_t position) { return static_cast<float>((position * 0x9e3779b97f4a7c15) >> 57); }

  float ranks_ = 0;
  float sum_of_ranks_ = 0;
};

/// Floats in a device's memory, written and checked in pieces so that the host needs no second copy of them.
class TestBuffer {
 public:
  TestBuffer(Device& device, size_t count) : device_(device), memory_(device.allocate(count * sizeof(float))) {}

  /// The first `count` elements.
  DeviceSpan span(size_t count) const { return {memory_.get(), count, Element::float32}; }

  template <class ValueAt>
  void fill(size_t count, ValueAt value_at) {
    for (size_t start = 0; start < count; start += piece_.size()) {
      const size_t size = std::min(piece_.size(), count - start);
      for (size_t i = 0; i < size; ++i) piece_[i] = value_at(start + i);
      device_.copy(memory_.get() + start * sizeof(float), piece_.data(), size * sizeof(float));
    }
  }

  /// Writes a value that equals no other, so that a transfer that never happened cannot pass.
  void spoil(size_t count) {
    fill(count, [](size_t) { return std::numeric_limits<float>::quiet_NaN(); });
  }

  template <class ValueAt>
  int64_t count_wrong(size_t count, ValueAt expected_at) {
    int64_t wrong = 0;
    for (size_t start = 0; start < count; start += piece_.size()) {
      const size_t size = std::min(piece_.size(), count - start);
      device_.copy(piece_.data(), memory_.get() + start * sizeof(float), size * sizeof(float));
      for (size_t i = 0; i < size; ++i) wrong += piece_[i] != expected_at(start + i) ? 1 : 0;
    }
    return wrong;
  }

 private:
  Device& device_;
  std::shared_ptr<std::byte[]> memory_;
  std::vector<float> piece_ = std::vector<float>(1 << 16);
};

}  // namespace preheat
