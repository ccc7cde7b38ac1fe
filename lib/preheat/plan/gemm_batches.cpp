#include "preheat/plan/gemm_batches.hpp"

#include <algorithm>
#include <map>

namespace preheat {
namespace {

/// Past this the headers are a small part of a batch's time, and a kill loses more work.
constexpr size_t kLargestBatch = 16;

constexpr size_t parts_needed(size_t total, size_t each) { return (total + each - 1) / each; }

}  // namespace

int64_t compile_slots(const GemmConfig& config, int64_t cpus, int64_t free_memory) {
  return std::max<int64_t>(1, std::min(config.jobs > 0 ? config.jobs : cpus, free_memory / config.memory_per_job));
}

std::vector<std::vector<size_t>> deal_batches(const std::vector<std::string>& families, int64_t slots) {
  if (families.empty()) return {};
  std::map<std::string_view, std::vector<size_t>> members;
  for (size_t kernel = 0; kernel < families.size(); ++kernel) members[families[kernel]].push_back(kernel);
  const auto at_once = static_cast<size_t>(slots);
  const size_t rounds = parts_needed(families.size(), at_once * kLargestBatch);
  const size_t size = parts_needed(families.size(), at_once * rounds);

  std::vector<std::vector<size_t>> batches;
  for (const auto& [family, kernels] : members) {
    // Neighbours cost about the same, so dealing them out in turn evens the batches.
    const size_t first = batches.size();
    const size_t count = parts_needed(kernels.size(), size);
    batches.resize(first + count);
    for (size_t i = 0; i < kernels.size(); ++i) batches[first + i % count].push_back(kernels[i]);
  }
  std::ranges::stable_sort(batches, std::greater(), [](const auto& batch) { return batch.size(); });
  return batches;
}

}  // namespace preheat
