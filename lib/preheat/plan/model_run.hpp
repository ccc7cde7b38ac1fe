#pragma once

// The training run that the capture phase warms up, and what its keys mean to the decoder.

#include <cstdint>
#include <map>
#include <optional>

#include "preheat/config/batch.hpp"
#include "preheat/config/capture.hpp"
#include "preheat/config/model.hpp"
#include "preheat/plan/rank_grid.hpp"

namespace preheat {

/// Attention takes this many queries at a time, with only the keys that they can see.
inline constexpr int64_t kAttentionBand = 256;

/// How many tokens a token attends to, itself included. 0 is all before it.
struct AttentionWindows {
  int64_t short_window = 0;
  int64_t long_window = 0;

  /// Every fourth layer and the last have the long window.
  int64_t of_block(const ModelConfig& model, int64_t block) const;
  /// What attention multiplies its scores by. A longer window gets a sharper softmax.
  double scale(const ModelConfig& model) const;
};

/// One microbatch under a key.
struct KeyShape {
  int64_t micro_batch = 1;
  int64_t seq_len = 1;  ///< Before context parallelism splits it.
  AttentionWindows windows;
};

struct ModelRun {
  CaptureConfig capture;
  BatchConfig batch;
  std::map<GraphKey, KeyShape> shapes;
};

/// The config's own run; without a `capture` section, two short steps at the batch's shape. Throws UsageError if the
/// decoder cannot run a key.
ModelRun plan_model_run(const std::optional<CaptureConfig>& capture, const std::optional<BatchConfig>& batch,
                        const RankGrid& grid);

}  // namespace preheat
