#pragma once

#include "preheat/capture/capture_protocol.hpp"
#include "preheat/stage/adamw.hpp"
#include "preheat/stage/sharded_model.hpp"

namespace preheat {

/// A whole training step at one shape, as something to capture: the pipeline, the reductions and the optimizer. Each
/// round has other tokens and another learning rate. The model and the optimizer must outlive the result, and the
/// result its graph.
GraphSubject training_step(ShardedModel& model, AdamW& optimizer, const StepShape& shape);

}  // namespace preheat
