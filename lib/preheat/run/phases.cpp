#include "preheat/run/phases.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "preheat/files/installation.hpp"
#include "preheat/files/shared_library.hpp"
#include "preheat/gemm/gemm_phase.hpp"
#include "preheat/health/health.hpp"
#include "preheat/rehearsal/command.hpp"
#include "preheat/rehearsal/job_environment.hpp"
#include "preheat/rehearsal/rehearsal.hpp"
#include "preheat/report/watched_job.hpp"

namespace preheat {
namespace {

/// Removes what an earlier run left in the rank's folder, which would pass for this run's.
void remove_old_logs(const RunFolder& folder, int rank) {
  std::error_code error;
  if (rank == 0) fs::remove(folder.manifest(), error);
  if (rank == 0) forget_watched_job(folder);
  fs::remove(folder.timeline(rank), error);
  for (const Pass* pass : Rehearsal::passes()) fs::remove(folder.log(rank, pass->name), error);
}

/// The sandbox mounts the listed paths, so a missing one is a mistake that need not wait for the rehearsal.
void check_listed_paths(const Config& config, Journal& journal) {
  const auto refuse = [&](const std::string& key, const fs::path& path) {
    const UsageError error(
        fmt::format("{} lists {}, which is not a folder on this node; create it, or list one above it", key,
                    path.string()),
        key);
    journal.fail("config", config.locate(error), Fault::usage);
  };
  std::error_code unreadable;
  for (const fs::path& path : config.job.overlay) {
    if (!fs::is_directory(path, unreadable)) refuse("job.overlay", path);
  }
  for (const fs::path& path : config.job.writable) {
    if (!fs::exists(path, unreadable)) refuse("job.writable", path);
  }
}

}  // namespace

Phases::Phases(const RunRequest& request, const PhaseContext& context, RunFolder folder)
    : request_(request), context_(context), folder_(std::move(folder)), cache_(context.config.cache) {}

void Phases::run(Phase phase) {
  if (phase == Phase::setup) finish_setup();
  if (phase == Phase::health) check_health(context_);
  if (phase == Phase::restore)
    restored_ = restore_cache(context_.config, context_.cluster, fingerprint(), context_.journal);
  if (phase == Phase::compile || phase == Phase::gemm) context_.device.release();  // their children need all of it
  if (phase == Phase::compile) compile();
  if (phase == Phase::gemm) warm_deep_gemm(context_, folder_);
  if (phase == Phase::publish) publish();
  if (phase == Phase::stage || phase == Phase::capture) {
    if (TorchPhases* torch = torch_phases()) phase == Phase::stage ? torch->stage(context_) : torch->capture(context_);
  }
}

const Fingerprint& Phases::fingerprint() {
  if (!fingerprint_) {
    const bool needed = context_.cluster.leads_node();
    fingerprint_ = needed ? take_fingerprint(context_.config.job.command, context_.site) : Fingerprint();
    if (needed) context_.journal.state_of_rank("fingerprint", fingerprint_->fields);
  }
  return *fingerprint_;
}

void Phases::finish_setup() {
  const Cluster& cluster = context_.cluster;
  Journal& journal = context_.journal;
  remove_old_logs(folder_, cluster.rank());
  shared_ = shared_variables(cluster, context_.site, cache_);
  if (cluster.rank() == 0) {
    Environment exported = request_.mode == RunRequest::Mode::gemm ? Environment() : shared_;
    if (const auto& gemm = context_.config.gemm; gemm && !gemm->cache_dir.empty()) {
      for (const std::string& variable : cache_.tool_of("deep_gemm")->variables) exported[variable] = gemm->cache_dir;
    }
    replace_file(folder_.env_script(), render_env_script(exported, folder_));
    journal.state("compile.rehearsed", false);
    journal.count("compile.graphs_compiled", 0);
    journal.count("compile.kernels_built", 0);
  }
  if (context_.config.job.command.empty()) return;
  if (context_.config.job.sandbox && chosen_phases(request_, context_.config).contains(Phase::compile)) {
    check_listed_paths(context_.config, journal);
  }

  // What no node can start is a mistake in the command. What only some cannot is those nodes' fault.
  const std::string obstacle = obstacle_to(context_.config.job.command, context_.site);
  const bool everywhere = cluster.world().all(!obstacle.empty());
  if (!obstacle.empty()) journal.fail("command", obstacle, everywhere ? Fault::usage : Fault::own);
}

std::string Phases::reason_to_rehearse() {
  if (request_.force) return "--force was given";
  if (!restored_) return "no store was restored from";
  if (std::string change = memory_->find_change(); !change.empty()) return change;
  if (holds_snapshot(context_.config, context_.cluster, fingerprint(), *restored_, memory_->snapshot())) return {};
  return "a node lacks part of what was compiled, or has another fingerprint";
}

void Phases::compile() {
  Journal& journal = context_.journal;
  const bool verifying = request_.mode == RunRequest::Mode::verify;
  Environment variables = shared_;
  variables.merge(portable_variables(context_.site));
  memory_.emplace(context_, folder_, cache_, fingerprint(), std::move(variables));
  if (!verifying) {
    const std::string reason = reason_to_rehearse();
    if (reason.empty()) {
      memory_->reuse();
      journal.pass("unchanged", "nothing has changed since the last proof, and every node's cache verifies");
      journal.state("compile.summary", "not rehearsed: nothing has changed since the last proof");
      return;
    }
    if (context_.cluster.rank() == 0) journal.state("compile.reason", reason);
    journal.progress("rehearsing, since " + reason);
  }

  if (context_.cluster.leads_node()) cache_.prepare();
  Rehearsal rehearsal(context_, folder_, cache_, fingerprint(), shared_);
  verifying ? rehearsal.verify() : rehearsal.warm();
  rehearsed_ = true;
  const bool passed = context_.cluster.world().all(!journal.failed());
  memory_->collect(rehearsal.scratch(), passed && !verifying);
}

void Phases::publish() {
  const PublishResult published = publish_cache(context_.config, context_.cluster, fingerprint(), context_.journal);
  if (rehearsed_) memory_->keep(published.snapshot);
}

TorchPhases* Phases::torch_phases() {
  if (torch_) return torch_.get();
  const Communicator& world = context_.cluster.world();
  const fs::path library = installed_path("lib/libpreheat_torch.so");
  if (world.all(!fs::exists(library))) {
    context_.journal.skip("LibTorch", "this Preheat was built without LibTorch");
    return nullptr;
  }
  context_.journal.progress("loading LibTorch");
  const SharedLibrary loaded(library);
  auto* const factory = loaded.function<decltype(preheat_new_torch_phases)>("preheat_new_torch_phases");
  if (factory == nullptr) context_.journal.fail("LibTorch", "cannot be loaded: " + loaded.error());
  if (world.all(factory != nullptr)) torch_.reset(factory());
  return torch_.get();
}

}  // namespace preheat
