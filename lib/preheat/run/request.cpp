#include "preheat/run/request.hpp"

#include <fmt/format.h>

#include "preheat/plan/batch_ramp.hpp"
#include "preheat/plan/capture_plan.hpp"
#include "preheat/plan/model_plan.hpp"
#include "preheat/plan/model_run.hpp"
#include "preheat/rehearsal/command.hpp"

namespace preheat {

Config resolve_config(const RunRequest& request, int world) {
  if (!request.mistake.empty()) throw UsageError(request.mistake);
  Config config = load_config(request.config_file, request.overrides);
  if (!request.command.empty()) config.job.command = request.command;
  if (request.mode == RunRequest::Mode::check) config.job.command.clear();
  if (request.mode == RunRequest::Mode::verify && config.job.command.empty()) {
    throw UsageError("verify needs the job's command: preheat verify [CONFIG] -- COMMAND...");
  }
  try {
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
  if (request.mode != RunRequest::Mode::verify) configured.insert(Phase::health);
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
