#pragma once

#include <memory>

#include "preheat/capture/graph.hpp"

namespace preheat {

/// A graph that records LibTorch's CPU operators below autograd. It is for checking a protocol, not for speed.
/// Throws CaptureError if this LibTorch has taken the dispatch key that the recorder needs.
std::unique_ptr<Graph> make_cpu_graph();

}  // namespace preheat
