#include "preheat/stage/sharded_model.hpp"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "preheat/stage/seeded_values.hpp"

namespace preheat {
namespace {

constexpr int64_t kBucketElements = 1 << 24;  // bounds the scratch memory of a reduction

std::vector<TensorGroup> connect_groups(const Cluster& cluster, Device& device) {
  std::vector<TensorGroup> groups;
  for (const Axis axis : kAxes) {
    const int first = cluster.grid().group(cluster.rank(), axis).front();
    groups.emplace_back(fmt::format("the {} group of rank {}", name(axis), first), device.connect(cluster.group(axis)));
  }
  return groups;
}

}  // namespace

ShardedModel::ShardedModel(const ModelConfig& model, const Cluster& cluster, Device& device)
    : config_(model),
      grid_(cluster.grid()),
      rank_(cluster.rank()),
      device_(device.name()),
      groups_(connect_groups(cluster, device)),
      loss_(at::zeros({}, at::dtype(at::kFloat).device(device_))) {
  const BlockGroups sharers{group(Axis::tp), group(Axis::cp)};
  for (const int stage : grid_.stages(rank_)) stages_.emplace_back(model, grid_, stage, sharers, device_);
}

std::vector<ShardedWeight> ShardedModel::weights() const {
  std::vector<ShardedWeight> all;
  for (const ModelStage& stage : stages_) std::ranges::move(stage.weights(), std::back_inserter(all));
  return all;
}

at::Tensor ShardedModel::draw_tokens(const StepShape& shape, int64_t batch) const {
  const at::Generator random = seeded_generator(fmt::format("batch {} of replica {}", batch, group(Axis::dp).rank()));
  return at::randint(config_.vocab_size, {shape.microbatches, shape.micro_batch, shape.seq_len + 1}, random, at::kLong)
      .to(device_);
}

at::Tensor ShardedModel::own_positions(const at::Tensor& sequences) const {
  const int64_t length = sequences.size(1) / group(Axis::cp).size();
  return sequences.narrow(1, length * group(Axis::cp).rank(), length);
}

at::Tensor ShardedModel::run_pass(const StagePass& pass, const at::Tensor& input, const at::Tensor& tokens) {
  ModelStage& stage = stages_.at(pass.stage / grid_.size(Axis::pp));
  if (!pass.backward) {
    const at::Tensor sequences = tokens[pass.microbatch];
    return stage.forward(stage.first() ? own_positions(sequences.slice(1, 0, -1)) : input,
                         own_positions(sequences.slice(1, 1)));
  }
  if (!stage.last()) return stage.backward(input);
  // The input is each token's loss, of which the step's loss is the mean.
  const int64_t step_tokens = tokens.size(0) * tokens.size(1) * (tokens.size(2) - 1) * grid_.size(Axis::dp);
  const double share = 1 / static_cast<double>(step_tokens);
  loss_.add_(input.detach().sum(), share);
  return stage.backward(at::full_like(input, share));
}

void ShardedModel::run_pipeline(const at::Tensor& tokens, PassResults* results) {
  const TensorGroup& pipeline = group(Axis::pp);
  const std::array shape = {tokens.size(1), (tokens.size(2) - 1) / grid_.size(Axis::cp), config_.hidden_size};
  std::map<StagePass, at::Tensor> inputs;
  for (const PipelineTick& tick : pipeline_schedule(grid_, rank_, tokens.size(0))) {
    std::vector<TensorTransfer> sends;
    if (tick.pass) {
      const at::Tensor result = run_pass(*tick.pass, inputs[*tick.pass], tokens);
      inputs.erase(*tick.pass);
      if (const auto next = tick.pass->next(grid_.stage_count())) {
        if (results != nullptr) (*results)[*tick.pass] = result;
        if (grid_.holder(next->stage) == pipeline.rank()) {
          inputs[*next] = result;
        } else {
          sends.push_back({result.contiguous(), grid_.holder(next->stage)});
        }
      }
    }
    std::vector<TensorTransfer> receives;
    for (const StagePass& pass : tick.arrivals) {
      inputs[pass] = at::empty(shape, at::dtype(scalar_type(config_.dtype)).device(device_));
      receives.push_back({inputs[pass], grid_.holder(pass.backward ? pass.stage + 1 : pass.stage - 1)});
    }
    pipeline.exchange(sends, receives);
  }
}

// The first and the last stage each hold a copy of a tied weight. Equal gradients keep the copies equal.
void ShardedModel::join_tied_gradients() {
  std::vector<at::Tensor> copies;
  for (const ShardedWeight& weight : weights()) {
    if (weight.spec.seed == "embedding") copies.push_back(weight.values.grad());
  }
  if (copies.size() == 2) {
    copies[1].copy_(copies[0].add_(copies[1]));
  } else if (copies.size() == 1) {
    const TensorGroup& pipeline = group(Axis::pp);
    const int other_end = pipeline.size() - 1 - pipeline.rank();
    const at::Tensor other = at::empty_like(copies[0]);
    pipeline.exchange({{copies[0], other_end}}, {{other, other_end}});
    copies[0].add_(other);
  }
}

void ShardedModel::reduce_gradients() {
  for (const Axis axis : {Axis::cp, Axis::dp}) {
    for (ModelStage& stage : stages_) {
      for (int64_t start = 0; start < stage.gradients().numel(); start += kBucketElements) {
        group(axis).all_reduce(stage.gradients().slice(0, start, start + kBucketElements));
      }
    }
    if (stages_.back().last()) group(axis).all_reduce(loss_);
  }
}

void ShardedModel::compute_gradients(const at::Tensor& tokens, PassResults* results) {
  for (ModelStage& stage : stages_) stage.gradients().zero_();
  loss_.zero_();
  run_pipeline(tokens, results);
  if (config_.tie_embeddings) join_tied_gradients();
  reduce_gradients();
}

}  // namespace preheat
