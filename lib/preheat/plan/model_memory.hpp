#pragma once

#include "preheat/plan/model_plan.hpp"

namespace preheat {

/// Estimates of a rank's peak memory, in bytes. They are doubles because a config may ask for more than 2^63.
struct ModelMemory {
  double stage = 0;
  double capture = 0;
};

/// For a model that check_model_fits accepts.
ModelMemory estimate_memory(const ModelConfig& model, const StepShape& shape, const RankGrid& grid, int rank);

}  // namespace preheat
