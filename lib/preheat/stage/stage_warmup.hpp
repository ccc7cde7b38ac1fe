#pragma once

#include <cstdint>
#include <vector>

#include "preheat/stage/sharded_model.hpp"

namespace preheat {

struct StageWarmup {
  std::vector<int64_t> input_shape;
  bool finite = false;  ///< Whether the loss and all gradients were.
};

/// One synthetic forward and backward pass through a stage of the model. It is collective over the stage's tp and cp
/// groups, and waits for no other stage. With `dynamic_batch`, a batch of 1 is warmed as 2, since compilers treat a
/// size of 1 as a constant.
///
/// Afterwards, also after an exception, the stage's mode, its weights and the random state are what they were, and it
/// holds no gradient and no saved activation.
StageWarmup warm_stage(const ShardedModel& model, ModelStage& stage, const StepShape& shape, bool dynamic_batch);

}  // namespace preheat
