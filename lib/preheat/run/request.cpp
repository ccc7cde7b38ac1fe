#include "preheat/run/request.hpp"

#include <fmt/format.h>

#include "preheat/plan/batch_ramp.hpp"
#include "preheat/plan/capture_plan.hpp"
#include "preheat/plan/gemm_plan.hpp"
#include "preheat/plan/model_plan.hpp"
#include "preheat/plan/model_run.hpp"
#include "preheat/rehearsal/command.hpp"

namespace preheat {

Config resolve_config(const RunRequest& request, int world) {
  if (!request.mistake.empty()) throw UsageError(request.mistake);
  if (request.out.empty()) throw UsageError("--out is empty; name a folder, or leave it out");
  Config config = load_config(request.config_file, request.overrides);
  if (!request.command.empty()) config.job.command = request.command;
  if (request.mode == RunRequest::Mode::check) config.job.command.clear();
  if (request.mode == RunRequest::Mode::verify && config.job.command.empty()) {
    throw UsageError("verify needs the job's command: preheat verify [CONFIG] -- COMMAND...");
  }
  if (request.mode == RunRequest::Mode::gemm) {
    if (!config.gemm) throw UsageError("gemm needs a model: preheat gemm deepseek-ai/DeepSeek-V3:8 --target h100");
    if (config.gemm->cache_dir.empty()) config.gemm->cache_dir = sglang_cache_folder();
    // The ranks only lend their CPUs, so the job's layout and device do not bind them.
    Config kept;
    kept.device = DeviceChoice::cpu;
    kept.cache = config.cache;
    kept.gemm = config.gemm;
    kept.timeouts = config.timeouts;
    kept.origins = config.origins;
    config = std::move(kept);
  }
  try {
    if (config.gemm && !config.gemm->cache_dir.empty() && !config.job.command.empty()) {
      throw UsageError(
          "gemm.cache_dir cannot go with a job's command, whose rehearsal fills deep_gemm in cache.local; leave it out",
          "gemm.cache_dir");
    }
    if (config.gemm) plan_gemm(*config.gemm);
    refuse_launchers(config.job.command);
    const RankGrid grid(config.parallel, world > 0 ? world : smallest_world(config.parallel));
    if (request.mode == RunRequest::Mode::check && !config.model) config.model = builtin_model(grid, config.parallel);
    if (config.model) check_model_fits(*config.model, config.batch, grid);
    if (config.batch) std::ignore = BatchRamp(*config.batch, grid.size(Axis::dp));
    if (config.capture) plan_capture(*config.capture);
    if (config.model) plan_model_run(config.capture, config.batch, grid);
  } catch (const UsageError& error) {
    throw UsageError(config.locate(error));
  }
  chosen_phases(request, config);
  return config;
}

std::set<Phase> chosen_phases(const RunRequest& request, const Config& config) {
  std::set<Phase> configured = {Phase::setup};
  if (request.mode == RunRequest::Mode::run || request.mode == RunRequest::Mode::check)
    configured.insert(Phase::health);
  if (config.gemm && (request.mode == RunRequest::Mode::run || request.mode == RunRequest::Mode::gemm)) {
    configured.insert(Phase::gemm);
  }
  if (request.mode == RunRequest::Mode::run && config.cache.store) configured.insert({Phase::restore, Phase::publish});
  if (!config.job.command.empty()) configured.insert(Phase::compile);
  if (config.model && request.mode != RunRequest::Mode::verify) configured.insert({Phase::stage, Phase::capture});
  if (request.phases.empty()) return configured;

  std::set<Phase> chosen = {Phase::setup};
  for (const std::string& word : request.phases) {
    const auto phase = static_cast<Phase>(argument_setting("--phases", word).choice(kPhaseNames));
    if (configured.contains(phase)) chosen.insert(phase);
  }
  return chosen;
}

}  // namespace preheat
