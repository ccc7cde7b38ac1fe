#pragma once

#include "preheat/gemm/node.hpp"

namespace preheat {

/// Runs the fallback command on this node for each model that takes it, unless it has succeeded before and its kernels
/// are still there. A failure goes into the journal, as do kernels that are neither derived nor left to the fallback,
/// and the next model is still tried.
void run_fallbacks(const GemmNode& node);

}  // namespace preheat
