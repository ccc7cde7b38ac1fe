#pragma once

#include <vector>

#include "preheat/capture/warmup.hpp"

namespace preheat {

/// Captures some graphs, in order and in step with all ranks; each rank may have others, or none. There is a vote
/// after each of:
///  1. No gather is in flight.
///  2. The bodies run dry, and their collectives match between ranks. They then run for real, which opens connections.
///  3. Capture succeeds, and changes no state.
///  4. The captured collectives are those of the dry run. Only then may anyone replay.
/// The state must be that of `start`, and is so again afterwards. Throws WarmupFailure.
void capture_graphs(const Warmup& warmup, const std::vector<PlannedGraph*>& graphs, const StateSnapshot& start);

}  // namespace preheat
