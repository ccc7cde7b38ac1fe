#pragma once

#include <memory>

#include "preheat/device/collectives.hpp"
#include "preheat/device/nccl/gpu_queue.hpp"

namespace preheat {

/// Collectives on the queue's stream, which a CUDA graph can capture. Their destruction closes `link`, and so is
/// collective too.
std::unique_ptr<Collectives> make_nccl_collectives(std::shared_ptr<GpuQueue> queue, GpuQueue::Link link, int rank,
                                                   int size);

}  // namespace preheat
