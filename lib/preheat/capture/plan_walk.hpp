#pragma once

#include "preheat/capture/warmup.hpp"

namespace preheat {

/// Collective. Takes the trainer through the steps of its capture plan, in ascending order, until every graph is
/// captured and two steps that replay it have been bit-equal to eager. Writes the four checks, and what it did as
/// "capture.*", to the journal. Throws WarmupFailure.
///
/// Afterwards the state and the random state are what they were; also after an exception, unless a peer was lost.
void walk_plan(const Warmup& warmup);

}  // namespace preheat
