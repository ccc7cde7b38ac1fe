#include "preheat/stage/torch_phases.hpp"

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <cmath>

#include "preheat/capture/blame.hpp"
#include "preheat/health/resources.hpp"
#include "preheat/plan/model_memory.hpp"
#include "preheat/stage/stage_warmup.hpp"
#include "preheat/stage/step_check.hpp"
#include "preheat/stage/thread_share.hpp"
#include "preheat/stage/training_step.hpp"

namespace preheat {
namespace {

/// Left alone, LibTorch would start a thread on every core in every rank. The user's own count is respected.
void share_cores(const PhaseContext& context) {
  const int share = thread_share(context.cluster.node());
  if (value_of(current_environment(), "OMP_NUM_THREADS").empty()) at::set_num_threads(share);
}

/// Collective. Refuses a model that would get the ranks killed for memory, with no word of why.
bool fits_in_memory(const PhaseContext& context, double own_bytes) {
  constexpr double kMebibyte = 1 << 20;
  constexpr double kBeyondAnyNode = 1e12;
  const auto own = static_cast<int64_t>(std::min(std::ceil(own_bytes / kMebibyte), kBeyondAnyNode));
  const bool on_host = at::Device(context.device.name()).is_cpu();
  const double needed =
      kMebibyte * static_cast<double>(context.cluster.node().all_reduce(on_host ? own : 0, Reduction::sum));
  const auto available = static_cast<double>(available_memory());
  const bool fits = needed <= available;
  if (context.cluster.world().all(fits)) return true;
  if (fits) {
    context.journal.fail("model memory", "the model does not fit on another node", Fault::consequence);
  } else {
    context.journal.fail("model memory",
                         fmt::format("the ranks on {} need about {:.1f} GB, but {:.1f} GB are available; lower "
                                     "model.layers or batch.seq_len, or put fewer ranks on a node",
                                     context.cluster.host(), needed / 1e9, available / 1e9),
                         Fault::usage);
  }
  return false;
}

/// Collective. The step's shape, once the rank is ready to build the model; nothing if the model does not fit.
std::optional<StepShape> get_ready(const PhaseContext& context, double ModelMemory::* phase) {
  const ModelConfig& model = context.config.model.value();
  const RankGrid& grid = context.cluster.grid();
  check_model_fits(model, context.config.batch, grid);
  share_cores(context);
  const StepShape shape = step_shape(context.config.batch, grid);
  if (!fits_in_memory(context, estimate_memory(model, shape, grid, context.cluster.rank()).*phase)) return std::nullopt;
  context.journal.progress("building the model");
  return shape;
}

StateDigest weight_digests(const ShardedModel& model) {
  NamedTensors weights;
  for (const auto& [spec, values] : model.weights()) weights[spec.name] = values;
  return digest(weights, model.device());
}

bool warm_stages(const PhaseContext& context, ShardedModel& model, const StepShape& shape) {
  const std::string check = "stage warmup";
  const bool dynamic = context.config.batch && context.config.batch->dynamic;
  const StateDigest before = weight_digests(model);
  std::optional<Symptom> symptom;
  int64_t batch = 0;
  for (ModelStage& stage : model.stages()) {
    context.journal.progress(fmt::format("warming stage {}", stage.index()));
    const StageWarmup warmup = warm_stage(model, stage, shape, dynamic);
    batch = warmup.input_shape.front();
    if (!warmup.finite)
      symptom = Symptom{fmt::format("stage {} gave a loss or gradient that is not finite", stage.index())};
  }
  if (const std::string parts = differing_parts(before, weight_digests(model)); !parts.empty()) {
    symptom = Symptom{"the warmup changed " + parts, -1};
  }
  if (!agree_sound(context.cluster.world(), context.journal, check, symptom)) return false;
  context.journal.pass(check,
                       fmt::format("each stage ran forward and backward on {} x {} tokens", batch, shape.seq_len));
  return true;
}

class DecoderPhases : public TorchPhases {
 public:
  void stage(const PhaseContext& context) override {
    const std::optional<StepShape> shape = get_ready(context, &ModelMemory::stage);
    if (!shape) return;
    ShardedModel model(*context.config.model, context.cluster, context.device);
    if (warm_stages(context, model, *shape)) check_step(model, *shape, context.cluster, context.journal);
  }

  void capture(const PhaseContext& context) override {
    const std::optional<StepShape> shape = get_ready(context, &ModelMemory::capture);
    if (!shape) return;
    ShardedModel model(*context.config.model, context.cluster, context.device);
    AdamW optimizer(model.weights(), model.device());
    capture_checked(training_step(model, optimizer, *shape), context.cluster.world(), context.journal);
  }
};

}  // namespace
}  // namespace preheat

preheat::TorchPhases* preheat_new_torch_phases() { return new preheat::DecoderPhases(); }
