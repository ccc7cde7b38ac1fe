#pragma once

#include <cstdint>
#include <optional>

#include "preheat/config/batch.hpp"
#include "preheat/config/model.hpp"
#include "preheat/plan/rank_grid.hpp"

namespace preheat {

/// A small model that fits the grid, whatever its sizes. Pass `parallel` too wherever it may list layers_per_stage.
ModelConfig builtin_model(const RankGrid& grid, const ParallelConfig& parallel = {});

/// Throws UsageError, with the key at fault and the sizes that would fit, unless the model and the batch can be split
/// over the grid.
void check_model_fits(const ModelConfig& model, const std::optional<BatchConfig>& batch, const RankGrid& grid);

/// What one replica takes in during the step that the stage phase checks.
struct StepShape {
  int64_t microbatches = 1;
  int64_t micro_batch = 1;
  int64_t seq_len = 1;  ///< Before context parallelism splits it.
};

/// The batch's own microbatches, but no more of them than fill the pipeline twice: more would only repeat the work.
StepShape step_shape(const std::optional<BatchConfig>& batch, const RankGrid& grid);

}  // namespace preheat
