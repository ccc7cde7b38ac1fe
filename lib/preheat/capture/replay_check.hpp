#pragma once

#include <set>

#include "preheat/capture/warmup.hpp"

namespace preheat {

/// Collective. Runs the step dry: eagerly, with its collectives noted and not made. The ranks then vote on whether
/// each ran only graphs of the step's key, and on whether their calls match. So a step that would hang is never run.
/// The state must be that of `start`, and is so again afterwards. Throws WarmupFailure.
void check_step_calls(const Warmup& warmup, const Step& step, const StateSnapshot& start);

/// Collective. Runs the step eagerly and then, from `start` again, with every captured graph replayed. Both must end in
/// the same bits, and the state is left there. Returns the graphs that were replayed. Throws WarmupFailure, which names
/// the first graph whose replay differs.
std::set<PlannedGraph*> check_step_replay(const Warmup& warmup, const Step& step, const StateSnapshot& start);

}  // namespace preheat
