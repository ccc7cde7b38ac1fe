#pragma once

#include <vector>

#include "preheat/gemm/stock.hpp"

namespace preheat {

/// Compiles the kernels that no node of the group has, each on exactly one node, and adds them to that node's stock.
/// Collective. A kernel that does not compile fails the node that tried, and the others are still built. Returns how
/// many this node built.
int64_t farm_kernels(const GemmNode& node, const Communicator& group, const std::vector<Kernel>& kernels, Stock& stock);

}  // namespace preheat
