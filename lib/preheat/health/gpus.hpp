#pragma once

#include "preheat/device/phase_context.hpp"

namespace preheat {

/// Checks the GPUs that the job can see on this node: that they answer, have sound memory, are distinct from all
/// others, and are as many as on the other nodes. Collective over the leaders.
void check_gpus(const PhaseContext& context);

}  // namespace preheat
