#include "preheat/plan/model_run.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "preheat/config/error.hpp"
#include "preheat/plan/batch_ramp.hpp"
#include "preheat/plan/model_plan.hpp"

namespace preheat {
namespace {

constexpr int64_t kMostInKey = int64_t{1} << 40;
constexpr int64_t kLongWindowEvery = 4;
constexpr double kSharpening = 1.0 / 32;  // for each factor of e in the window

/// The longest sequence of at most `limit` tokens that `tokens` divides into and `cp` ranks can share; 0 if none.
int64_t longest_sequence(int64_t tokens, int64_t limit, int64_t cp) {
  int64_t longest = 0;
  for (int64_t factor = 1; factor * factor <= tokens; ++factor) {
    if (tokens % factor != 0) continue;
    for (const int64_t length : {factor, tokens / factor}) {
      if (length <= limit && length % cp == 0) longest = std::max(longest, length);
    }
  }
  return longest;
}

KeyShape shape_of_key(const GraphKey& key, const BatchConfig& batch, int cp) {
  const auto refuse = [&](const std::string& problem) {
    return UsageError(fmt::format("the model cannot run the key {}: {}", key_text(key), problem), "capture.segments");
  };
  const auto field = [&](const std::string& name, int64_t least, int64_t otherwise) {
    const int64_t value = key.contains(name) ? key.at(name) : otherwise;
    if (value >= least && value <= kMostInKey) return value;
    throw refuse(fmt::format("{} is {}; use {} to 2^40", name, value, least));
  };
  const int64_t tokens = field("tokens", 1, batch.micro_batch * batch.seq_len);
  const int64_t limit = field("max_seq_len", 1, field("seq_len", 1, batch.seq_len));
  const int64_t seq_len = longest_sequence(tokens, limit, cp);
  if (seq_len == 0) {
    throw refuse(
        fmt::format("its {0} tokens make no sequences of at most {1} that {2} cp ranks can share; make tokens "
                    "and max_seq_len multiples of {2}",
                    tokens, limit, cp));
  }
  return {tokens / seq_len, seq_len, {field("ws_short", 0, 0), field("ws_long", 0, 0)}};
}

}  // namespace

int64_t AttentionWindows::of_block(const ModelConfig& model, int64_t block) const {
  return block % kLongWindowEvery == 0 || block == model.layers ? long_window : short_window;
}

double AttentionWindows::scale(const ModelConfig& model) const {
  return (1 + kSharpening * std::log1p(static_cast<double>(long_window))) /
         std::sqrt(static_cast<double>(model.head_dim));
}

ModelRun plan_model_run(const std::optional<CaptureConfig>& capture, const std::optional<BatchConfig>& batch,
                        const RankGrid& grid) {
  const StepShape shape = step_shape(batch, grid);
  ModelRun run{.batch = {.micro_batch = shape.micro_batch, .seq_len = shape.seq_len}};
  if (capture && !batch) run.batch.seq_len = BatchConfig().seq_len * grid.size(Axis::cp);  // room for a window
  if (capture && batch && batch->total_tokens) {
    run.batch = *batch;
  } else {
    // One more than the pipeline holds, so that the first stage has to use a pair of graphs again.
    const int64_t microbatches = std::min<int64_t>(shape.microbatches, grid.size(Axis::pp) + 1);
    const int64_t microstep = BatchRamp(run.batch, grid.size(Axis::dp)).microstep_tokens();
    if (microstep > kMostInKey) {
      throw UsageError(fmt::format("a microstep of {} tokens is too large for the model; lower batch.micro_batch or "
                                   "batch.seq_len",
                                   microstep),
                       "batch");
    }
    run.batch.total_tokens = microbatches * microstep;
  }
  run.capture = capture.value_or(CaptureConfig{.segments = {{2, {{"tokens", shape.micro_batch * shape.seq_len}}}}});
  for (const KeySegment& segment : run.capture.segments) {
    if (run.shapes.contains(segment.key)) continue;
    run.shapes[segment.key] = shape_of_key(segment.key, run.batch, grid.size(Axis::cp));
  }
  return run;
}

}  // namespace preheat
