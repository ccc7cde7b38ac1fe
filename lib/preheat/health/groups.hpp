#pragma once

#include "preheat/device/phase_context.hpp"

namespace preheat {

/// Runs every collective on every group of the grid, checks each value, and measures latency and bandwidth.
/// Collective over the world.
void check_groups(const PhaseContext& context);

}  // namespace preheat
