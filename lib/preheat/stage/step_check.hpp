#pragma once

#include "preheat/report/journal.hpp"
#include "preheat/stage/sharded_model.hpp"

namespace preheat {

/// Collective. Runs one real pipeline step of a model that still has its initial weights, and compares its loss, its
/// gradients and each stage's results with the same model unsharded. Every collective must also have
/// given all its ranks the same bits. Writes the check "sharded step".
///
/// At fault are the ranks whose collectives gave them damaged data; failing that, those whose results are the first
/// to go wrong on the way through the pipeline and back.
bool check_step(ShardedModel& model, const StepShape& shape, const Cluster& cluster, Journal& journal);

}  // namespace preheat
