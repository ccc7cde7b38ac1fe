#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <vector>

#include "preheat/capture/tensor_group.hpp"
#include "preheat/plan/model_run.hpp"
#include "preheat/plan/model_weights.hpp"
#include "preheat/stage/fp8_copy.hpp"

namespace preheat {

/// The groups that share the work of one block: tp splits its weights, and cp its sequence.
struct BlockGroups {
  TensorGroup tp;
  TensorGroup cp;
};

struct ShardedWeight {
  WeightSpec spec;
  at::Tensor values;           ///< A leaf that requires grad.
  std::optional<Fp8Copy> fp8;  ///< What a forward pass uses instead.
};

struct AttentionSettings {
  AttentionWindows windows;
  std::optional<double> scale;  ///< Empty: what the windows call for.
};

/// This rank's part of one block of the decoder (see model_weights.hpp). Activations are [batch, this cp rank's
/// positions, hidden], and the same on all tp ranks.
class ShardedBlock {
 public:
  ShardedBlock(const ModelConfig& model, int64_t index, BlockGroups groups, at::Device device);

  const std::vector<ShardedWeight>& weights() const { return weights_; }
  /// Gives each matrix but the embedding a copy, which must be refreshed before the next forward pass.
  void add_fp8_copies();

  /// The embedding takes token ids. The head gives the logits of this rank's part of the vocabulary.
  at::Tensor forward(const at::Tensor& input, const AttentionSettings& settings) const;
  /// For the head: each token's cross-entropy over the whole vocabulary, in fp32, without gathering the logits.
  at::Tensor token_losses(const at::Tensor& logits, const at::Tensor& targets) const;

 private:
  const ShardedWeight& weight(std::string_view role) const;
  at::Tensor matrix(std::string_view role) const;
  at::Tensor normed(const at::Tensor& input, const at::Tensor& scale) const;
  at::Tensor embed(const at::Tensor& tokens) const;
  at::Tensor attention(const at::Tensor& input, const AttentionSettings& settings) const;
  at::Tensor feed_forward(const at::Tensor& input) const;

  ModelConfig model_;
  int64_t index_;
  BlockGroups groups_;
  std::vector<ShardedWeight> weights_;
};

}  // namespace preheat
