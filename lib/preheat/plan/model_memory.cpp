#include "preheat/plan/model_memory.hpp"

#include <algorithm>

#include "preheat/plan/model_weights.hpp"

namespace preheat {
namespace {

constexpr double kFloatBytes = 4;

double real(int64_t value) { return static_cast<double>(value); }

/// The weights in a block, for one of `tp` ranks.
double block_size(const ModelConfig& model, int64_t block, double tp) {
  if (block == 0 || block == head_block(model)) return real(model.vocab_size) * real(model.hidden_size) / tp;
  const double heads = 2 * real(model.heads) / tp + 2 * std::max(1.0, real(model.kv_heads) / tp);
  return real(model.hidden_size) * (heads * real(model.head_dim) + 3 * real(model.intermediate_size) / tp);
}

/// The bytes that a block saves for its backward pass, for each token.
double saved_bytes(const ModelConfig& model, int64_t block, double tp, double element) {
  if (block == 0) return 0;
  if (block == head_block(model)) return 3 * kFloatBytes * real(model.vocab_size) / tp;
  const double split = 4 * real(model.intermediate_size) + 6 * real(model.heads) * real(model.head_dim);
  return element * (6 * real(model.hidden_size) + split / tp);
}

}  // namespace

ModelMemory estimate_memory(const ModelConfig& model, const StepShape& shape, const RankGrid& grid, int rank) {
  const double element = model.dtype == Precision::bf16 ? 2 : kFloatBytes;
  const double tp = grid.size(Axis::tp);
  const double tokens = real(shape.micro_batch) * real(shape.seq_len);
  double weights = 0;
  double activations = 0;
  for (const int stage : grid.stages(rank)) {
    const double in_flight = real(std::min<int64_t>(shape.microbatches, grid.stage_count() - stage));
    for (const int64_t block : stage_blocks(model, grid, stage)) {
      weights += block_size(model, block, tp);
      activations += in_flight * tokens / grid.size(Axis::cp) * saved_bytes(model, block, tp, element);
    }
  }
  // The unsharded run holds one whole block with its gradient, each block's input, and this rank's share of the result.
  double whole_block = 0;
  for (const int64_t block : {int64_t{1}, head_block(model)}) {
    whole_block = std::max(whole_block, 2 * kFloatBytes * block_size(model, block, 1) +
                                            tokens * saved_bytes(model, block, 1, kFloatBytes));
  }
  const double unsharded =
      whole_block + kFloatBytes * (weights + tokens * real(model.layers) * real(model.hidden_size));
  // Weights, gradients and two moments: as they are, as they were before the phase, and as they were before capture.
  constexpr double kCaptureCopies = 4 * 3;
  return {.stage = 2 * element * weights + std::max(activations, unsharded),
          .capture = kCaptureCopies * element * weights + activations};
}

}  // namespace preheat
