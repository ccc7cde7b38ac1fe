#pragma once

#include "preheat/device/phase_context.hpp"

namespace preheat {

/// The `health` phase: each node by itself, then the nodes in pairs, then the collectives of every group.
void check_health(const PhaseContext& context);

}  // namespace preheat
