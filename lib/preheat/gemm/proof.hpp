#pragma once

#include <optional>

#include "preheat/gemm/stock.hpp"

namespace preheat {

/// The GPU that a node has, as DeepGEMM would find it.
struct PresentGpu {
  GpuTarget target;
  int64_t free_bytes = 0;
};

/// Nothing if PyTorch finds none. Throws GemmFailure.
std::optional<PresentGpu> find_present_gpu(const GemmNode& node);

/// Has DeepGEMM publish the stock's cubins that its cache lacks, as if it had compiled them. Then has it load every
/// kernel from that cache, with a compiler that fails if it is called. Throws GemmFailure.
void publish_and_prove(const GemmNode& node, const GpuTarget& target, const std::vector<Kernel>& kernels,
                       const Stock& stock, int64_t max_m);

/// Launches each kernel from the cache on the real GPU, and checks its product. The run is partial if the GPU's memory
/// rules some out. Throws GemmFailure.
void launch_kernels(const GemmNode& node, const PresentGpu& gpu, const std::vector<Kernel>& kernels, int64_t max_m);

}  // namespace preheat
