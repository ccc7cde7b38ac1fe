#pragma once

#include "preheat/device/nccl/gpu_queue.hpp"

namespace preheat {

/// Multiplies square matrices in the GPU's memory, stored by rows. Returns the seconds that the GPU spent on it.
double multiply_on_gpu(GpuQueue& queue, const float* left, const float* right, float* product, int side);

}  // namespace preheat
