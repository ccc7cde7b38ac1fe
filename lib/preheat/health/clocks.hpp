#pragma once

#include "preheat/device/phase_context.hpp"

namespace preheat {

/// Fails a node whose clock is certainly further than `health.max_clock_skew` from the median node's. Collective over
/// the leaders.
void check_clocks(const PhaseContext& context);

}  // namespace preheat
