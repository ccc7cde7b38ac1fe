#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "preheat/config/gemm.hpp"

namespace preheat {

/// How many compilers a node runs at once: one for each CPU, as far as memory and `gemm.jobs` allow, and at least one.
int64_t compile_slots(const GemmConfig& config, int64_t cpus, int64_t free_memory);

/// Deals kernels, by index, into batches that parse their headers once, largest first. Kernels share a batch only if
/// their `families` are equal. Batches are no larger than keeps all `slots` busy.
std::vector<std::vector<size_t>> deal_batches(const std::vector<std::string>& families, int64_t slots);

}  // namespace preheat
