#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <vector>

#include "preheat/device/device.hpp"
#include "preheat/plan/model_plan.hpp"
#include "preheat/plan/pipeline_schedule.hpp"
#include "preheat/stage/model_stage.hpp"

namespace preheat {

/// What each of this rank's passes gave: activations, each token's loss from the last stage, or an input's gradient.
using PassResults = std::map<StagePass, at::Tensor>;

/// This rank's part of the whole decoder, split on all four axes.
class ShardedModel {
 public:
  /// Given a pass and what the pass before it gave, runs it and returns its result, which must keep its values until
  /// the next call.
  using PassRunner = std::function<at::Tensor(const StagePass& pass, const at::Tensor& input)>;

  /// `groups` are by axis. The model must be one that check_model_fits accepts.
  ShardedModel(const ModelConfig& model, RankGrid grid, int rank, at::Device device, std::vector<TensorGroup> groups);
  /// Collective over the world. It connects groups of its own.
  ShardedModel(const ModelConfig& model, const Cluster& cluster, Device& device);

  const ModelConfig& config() const { return config_; }
  at::Device device() const { return device_; }
  /// The device and the type of weights and activations.
  at::TensorOptions options() const;
  const RankGrid& grid() const { return grid_; }
  /// By axis.
  const std::vector<TensorGroup>& groups() const { return groups_; }
  const TensorGroup& group(Axis axis) const { return groups_.at(static_cast<size_t>(axis)); }
  /// The stages that this rank holds, ascending.
  std::vector<ModelStage>& stages() { return stages_; }
  ModelStage& stage(int index) { return stages_.at(index / grid_.size(Axis::pp)); }
  std::vector<ShardedWeight> weights() const;

  /// This replica's token ids for the batch of that number: [microbatches, micro_batch, seq_len + 1], since each
  /// token's target is the next.
  at::Tensor draw_tokens(const StepShape& shape, int64_t batch) const;
  /// This cp rank's positions of a tensor whose dimension 1 is the whole sequence.
  at::Tensor own_positions(const at::Tensor& sequences) const;

  /// What one token's loss counts for in the mean over a step and all its replicas.
  double token_share(const StepShape& shape) const;

  /// Collective. Takes the step's microbatches through this rank's stages, one forward and one backward.
  void run_pipeline(const StepShape& shape, const PassRunner& run) const;
  /// Collective. Sums the gradients of the two copies of a tied weight, if the model has one.
  void join_tied_gradients() const;

  /// Collective. Runs the pipeline forward and backward over `tokens`, and leaves the gradients of the mean loss over
  /// all replicas in the weights.
  void compute_gradients(const at::Tensor& tokens, PassResults& results);
  /// That mean loss, on the ranks that hold the last stage; 0 on the others.
  const at::Tensor& loss() const { return loss_; }

 private:
  at::Tensor run_pass(const StagePass& pass, const at::Tensor& input, const at::Tensor& tokens, double share);
  void reduce_gradients();

  ModelConfig config_;
  RankGrid grid_;
  int rank_;
  at::Device device_;
  std::vector<TensorGroup> groups_;
  std::vector<ModelStage> stages_;
  at::Tensor loss_;
};

}  // namespace preheat
