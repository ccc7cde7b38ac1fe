#include "preheat/stage/stage_warmup.hpp"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "preheat/capture/state_snapshot.hpp"
#include "preheat/stage/seeded_values.hpp"

namespace preheat {

StageWarmup warm_stage(const ShardedModel& model, ModelStage& stage, const StepShape& shape, bool dynamic_batch) {
  const RandomState random(model.device());
  const auto restore = c10::make_scope_exit([&, mode = stage.mode] {
    stage.release();
    stage.mode = mode;
    random.restore();
  });
  stage.mode = {.training = true, .deallocate_outputs = false};

  const ModelConfig& config = model.config();
  const int64_t batch = dynamic_batch && shape.micro_batch == 1 ? 2 : shape.micro_batch;
  const int64_t length = shape.seq_len / model.grid().size(Axis::cp);
  const at::Generator generator = seeded_generator(fmt::format("warmup of stage {}", stage.index()));
  const auto token_ids = [&](int64_t vocabulary) {
    return at::randint(vocabulary, {batch, length}, generator, at::kLong).to(model.device());
  };
  const at::Tensor input =
      stage.first()
          ? token_ids(config.vocab_size)
          : at::randn({batch, length, config.hidden_size}, generator).to(model.device(), scalar_type(config.dtype));

  const at::AutoGradMode recording(true);
  const at::Tensor output = stage.forward(input);
  const at::Tensor loss =
      stage.last() ? at::cross_entropy_loss(output.flatten(0, 1).to(at::kFloat), token_ids(output.size(-1)).flatten())
                   : output.sum();
  loss.backward();
  for (const TensorGroup& group : model.groups()) group.finish();

  bool finite = all_finite(loss);
  for (const ShardedWeight& weight : stage.weights()) finite = finite && all_finite(weight.values.grad());
  return {input.sizes().vec(), finite};
}

}  // namespace preheat
