#pragma once

// What capture/ needs of CUDA. CMake picks the folder that defines it: cuda/, or no_cuda/, where each call throws.

#include <c10/core/Stream.h>

#include <memory>

#include "preheat/capture/graph.hpp"

namespace preheat {

/// A CUDA graph with a memory pool of its own, so that graphs may be replayed in any order. It is captured and replayed
/// on the thread's current stream, which a DeviceScope sets.
std::unique_ptr<Graph> make_cuda_graph(at::Device device);

/// Starts LibTorch's CUDA side, and gives the stream as LibTorch knows it.
c10::Stream adopt_cuda_stream(at::Device device, void* stream);

}  // namespace preheat
