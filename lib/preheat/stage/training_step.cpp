#include "preheat/stage/training_step.hpp"

namespace preheat {
namespace {

constexpr double kRateIncrement = 1e-3;  // enough to change a bf16 weight

}  // namespace

GraphSubject training_step(ShardedModel& model, AdamW& optimizer, const StepShape& shape) {
  const at::Tensor tokens = model.draw_tokens(shape, 0);
  for (ModelStage& stage : model.stages()) stage.gradients();
  const auto prepare = [&model, &optimizer, shape, tokens](int round) {
    tokens.copy_(model.draw_tokens(shape, round));
    optimizer.set_rate(kRateIncrement * (round + 1));
  };
  const auto body = [&model, &optimizer, tokens] {
    model.compute_gradients(tokens);
    optimizer.step();
  };
  const auto state = [&model, &optimizer, tokens] {
    NamedTensors all = optimizer.state();
    all["the tokens"] = tokens;
    all["the loss"] = model.loss();
    for (const auto& [spec, values] : model.weights()) {
      all[spec.name] = values;
      all[spec.name + ".grad"] = values.grad();
    }
    return all;
  };
  return {.name = "training step",
          .key = {{"microbatches", shape.microbatches}, {"micro_batch", shape.micro_batch}, {"seq_len", shape.seq_len}},
          .device = model.device(),
          .prepare = prepare,
          .body = body,
          .state = state,
          .groups = model.groups()};
}

}  // namespace preheat
