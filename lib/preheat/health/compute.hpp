#pragma once

#include "preheat/device/phase_context.hpp"

namespace preheat {

/// Runs one seeded computation on every rank, and fails a rank whose result or speed is unlike the majority's. The
/// data passes through the device's memory, and the arithmetic is the host's. Collective over the world.
void check_compute(const PhaseContext& context);

}  // namespace preheat
