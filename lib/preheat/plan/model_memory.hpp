#pragma once

// Estimates of a rank's peak memory in each phase, in bytes, for a model that check_model_fits accepts. They are
// doubles because a config may ask for more than 2^63.

#include "preheat/plan/model_plan.hpp"
#include "preheat/plan/model_run.hpp"

namespace preheat {

double stage_memory(const ModelConfig& model, const StepShape& shape, const RankGrid& grid, int rank);
double capture_memory(const ModelConfig& model, const ModelRun& run, const RankGrid& grid, int rank);

}  // namespace preheat
