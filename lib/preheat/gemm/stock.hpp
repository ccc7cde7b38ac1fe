#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "preheat/gemm/recording.hpp"

namespace preheat {

/// Whether the bytes are an ELF file for a GPU, with nothing cut off its end.
bool is_whole_cubin(std::string_view bytes);

/// The cubins that a node has for a recording's kernels, by index, and the ways to get more without compiling.
class Stock {
 public:
  /// Takes what is in the real cache, and what an interrupted run had built. Removes damaged entries from the real
  /// cache, since DeepGEMM would stop at them rather than compile them again.
  Stock(const GemmNode& node, const std::vector<Kernel>& kernels);

  /// Empty if the node lacks it.
  const std::string& cubin(size_t index) const { return cubins_.at(index); }
  /// Keeps the bytes if they are a whole cubin, and says whether they are.
  bool add(size_t index, std::string bytes);
  /// Whether the real cache had the kernel from the start.
  bool cached(size_t index) const { return cached_.at(index); }
  /// Where a new build waits until it is in the real cache.
  fs::path waiting_place(size_t index) const;

  /// Collective, over nodes that have the same kernels. The indices of those that none of them has.
  std::vector<size_t> lacked_by_all(const Communicator& group) const;
  /// Collective. The first node takes from the store what no node has. Returns how many it took.
  int64_t take_from_store(const Communicator& group);
  /// Collective. Gives each node every cubin that any has.
  void exchange(const Communicator& group);

  /// For when all kernels are in the real cache.
  void clear_waiting_places() const;
  /// Adds what the store lacks. Returns false if it is read-only.
  bool save_to_store() const;

 private:
  void take_from_cache(size_t index);
  /// For each kernel, the first rank of the group that has it, or else the group's size.
  std::vector<int64_t> holders(const Communicator& group) const;

  const GemmNode& node_;
  const std::vector<Kernel>& kernels_;
  std::vector<std::string> cubins_;
  std::vector<bool> cached_;
};

}  // namespace preheat
