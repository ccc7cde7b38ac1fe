#include "preheat/plan/model_plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "preheat/config/error.hpp"
#include "preheat/plan/batch_ramp.hpp"

namespace preheat {
namespace {

constexpr int64_t kDefaultTokensPerRank = 16;
constexpr int64_t kLargestSuggestion = 1024;

/// "1, 2 or 4": the sizes that `fits` accepts.
std::string fitting_sizes(const std::function<bool(int64_t)>& fits) {
  std::vector<int64_t> sizes;
  for (int64_t size = 1; size <= kLargestSuggestion; ++size) {
    if (fits(size)) sizes.push_back(size);
  }
  std::string text;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (i > 0) text += i + 1 == sizes.size() ? " or " : ", ";
    text += std::to_string(sizes[i]);
  }
  return text;
}

/// The part of the model that `tp` ranks cannot share, if there is one.
std::optional<std::string> indivisible_part(const ModelConfig& model, int64_t tp) {
  if (model.heads % tp != 0) return fmt::format("{} attention heads", model.heads);
  if (model.kv_heads % tp != 0 && tp % model.kv_heads != 0) return fmt::format("{} key-value heads", model.kv_heads);
  if (model.intermediate_size % tp != 0) return fmt::format("an intermediate size of {}", model.intermediate_size);
  if (model.vocab_size < tp) return fmt::format("a vocabulary of {}", model.vocab_size);
  return std::nullopt;
}

}  // namespace

ModelConfig builtin_model(const RankGrid& grid, const ParallelConfig& parallel) {
  const int64_t tp = grid.size(Axis::tp);
  const std::vector<int64_t>& listed = parallel.layers_per_stage;
  return {.hidden_size = 64,
          .heads = 4 * tp,
          .kv_heads = 2 * tp,
          .head_dim = 16,
          .intermediate_size = 128 * tp,
          .layers = listed.empty() ? std::max(2, grid.stage_count()) : std::reduce(listed.begin(), listed.end()),
          .vocab_size = 256 * tp};
}

void check_model_fits(const ModelConfig& model, const std::optional<BatchConfig>& batch, const RankGrid& grid) {
  const int tp = grid.size(Axis::tp);
  if (const auto part = indivisible_part(model, tp)) {
    throw UsageError(fmt::format("parallel.tp is {}, but the model has {}; use {}", tp, *part,
                                 fitting_sizes([&](int64_t size) { return !indivisible_part(model, size); })),
                     "parallel.tp");
  }
  grid.split_layers(model.layers);
  const int64_t seq_len = step_shape(batch, grid).seq_len;
  if (const int cp = grid.size(Axis::cp); seq_len % cp != 0) {
    throw UsageError(fmt::format("parallel.cp is {}, but batch.seq_len is {}; use {}", cp, seq_len,
                                 fitting_sizes([&](int64_t size) { return seq_len % size == 0; })),
                     "parallel.cp");
  }
}

StepShape step_shape(const std::optional<BatchConfig>& batch, const RankGrid& grid) {
  const int64_t enough = 2 * grid.size(Axis::pp);
  if (!batch) return {.microbatches = enough, .micro_batch = 2, .seq_len = kDefaultTokensPerRank * grid.size(Axis::cp)};
  const int64_t accumulation = BatchRamp(*batch, grid.size(Axis::dp)).max_accumulation();
  return {.microbatches = batch->total_tokens ? std::min(enough, accumulation) : enough,
          .micro_batch = batch->micro_batch,
          .seq_len = batch->seq_len};
}

}  // namespace preheat
