#pragma once

#include "preheat/device/phase_context.hpp"

namespace preheat {

/// Multiplies the same seeded matrices on every rank's device, and fails a rank whose result or speed is unlike the
/// majority's. Collective over the world.
void check_compute(const PhaseContext& context);

}  // namespace preheat
