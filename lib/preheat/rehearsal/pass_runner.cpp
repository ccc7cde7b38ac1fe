#include "preheat/rehearsal/pass_runner.hpp"

#include <fmt/format.h>

#include <array>
#include <thread>

#include "preheat/process/cpus.hpp"
#include "preheat/rehearsal/job_environment.hpp"
#include "preheat/rehearsal/unseen_writes.hpp"
#include "preheat/report/folding.hpp"

namespace preheat {
namespace {

using Writes = MountRule::Writes;

constexpr Seconds kPollInterval(0.02);
constexpr Seconds kRoundInterval(0.5);
/// After a failure, the others get a moment to fail by themselves, so that a fault of all is not pinned on the first.
constexpr int kRoundsAfterFault = 1;
/// A rank can lose its peer before the peer has finished dying. This is how long the cause gets to show itself.
constexpr int kRoundsAfterConsequence = 10;

std::string activity(const Pass& pass, const RehearsedJob& job) {
  const Account& account = job.account();
  if (!job.running()) return pass.name + (job.failure() ? ": failed" : ": done");
  if (account.steps > 0) return fmt::format("{}: step {}", pass.name, account.steps + 1);
  if (account.graphs_compiled.empty()) return pass.name + ": starting";
  return fmt::format("{}: graph {}", pass.name, account.graphs_compiled.size());
}

/// Collective. `known` is how many had paused when the agents were last told.
void spread_pauses(const Communicator& world, const RehearsedJob& job, int64_t& known) {
  const int64_t own = job.account().paused ? 1 : 0;
  const int64_t count = world.all_reduce(own, Reduction::sum);
  if (std::exchange(known, count) == count) return;
  std::vector<int64_t> paused(world.size());
  paused[world.rank()] = own;
  world.all_reduce(paused, Reduction::max);
  std::vector<int> ranks;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (paused[rank] != 0) ranks.push_back(rank);
  }
  job.tell_paused(ranks);
}

}  // namespace

PassRunner::PassRunner(const PhaseContext& context, RunFolder folder, const LocalCache& cache, Environment shared)
    : context_(context),
      folder_(std::move(folder)),
      cache_(cache),
      shared_(std::move(shared)),
      deadline_(Deadline::after(context.config.timeouts.of(Phase::compile))) {
  const std::string own = context.cluster.leads_node() ? drafts_.of(cache.tools().front()).string() : "";
  scratch_ = fs::path(context.cluster.node().broadcast(own, 0)) / std::to_string(context.cluster.rank());
}

std::vector<MountRule> PassRunner::mount_rules(const StagedCache& staged) const {
  std::vector<MountRule> rules;
  const fs::path own_temp = value_of(current_environment(), "TMPDIR");
  for (const fs::path& temp : {fs::path("/tmp"), fs::path("/var/tmp"), own_temp}) {
    std::error_code error;
    if (temp.is_absolute() && fs::is_directory(temp, error)) rules.push_back({temp, Writes::real});
  }
  rules.push_back({context_.site.folder, Writes::discarded});
  for (const fs::path& path : context_.config.job.overlay) rules.push_back({path, Writes::discarded});
  for (const fs::path& path : context_.config.job.writable) rules.push_back({path, Writes::real});
  rules.push_back({scratch_.parent_path(), Writes::real});
  for (const StagedFolder& folder : staged.folders()) rules.push_back({folder.real, Writes::real, folder.staged});
  return rules;
}

ChildSpec PassRunner::set_stage(Stage& stage) const {
  const Cluster& cluster = context_.cluster;
  const bool sandboxed = context_.config.job.sandbox;
  if (cluster.leads_node()) stage.cache.emplace(cache_);
  if (cluster.leads_node() && sandboxed) {
    try {
      stage.sandbox.emplace(mount_rules(*stage.cache), context_.site, scratch_.parent_path() / "overlays");
    } catch (const SandboxUnavailable& error) {
      throw UsageError(
          fmt::format("no sandbox can be made ({}); to rehearse without one, so that the job really writes "
                      "its logs and checkpoints, use --set job.sandbox=false",
                      error.what()));
    }
  }

  ChildSpec spec{
      .command = context_.config.job.command, .site = {context_.site.folder, shared_}, .cpus = unbound_cpus()};
  if (sandboxed) {
    spec.sandbox = std::stoi(cluster.node().broadcast(std::to_string(stage.sandbox ? stage.sandbox->holder() : 0), 0));
  } else {
    Environment staged;
    if (stage.cache) {
      for (const StagedFolder& folder : stage.cache->folders()) staged[folder.variable] = folder.staged;
    }
    for (const auto& [name, real] : cache_.variables())
      spec.site.variables[name] = cluster.node().broadcast(staged[name], 0);
  }
  spec.site.variables.merge(launcher_variables(cluster, context_.site, context_.config.job.launcher));
  spec.site.variables.merge(node_variables(cluster, context_.site));
  bound_compile_workers(spec.site.variables, cluster, context_.config.job.compile_memory);
  return spec;
}

/// Ranks compare notes in rounds. One whose job runs joins a round twice a second; the others wait for it.
void PassRunner::attend(RehearsedJob& job, const Pass& pass, PassResult& result) const {
  const Communicator& world = context_.cluster.world();
  int64_t paused = 0;
  for (int rounds_since_failure = 0;;) {
    for (const Deadline round = Deadline::after(kRoundInterval); job.running() && !round.passed(); job.poll()) {
      std::this_thread::sleep_for(kPollInterval);
    }
    context_.journal.progress(activity(pass, job));
    const bool at_fault = job.failure() && job.failure()->fault != Fault::consequence;
    std::array<int64_t, 4> notes = {job.running(), job.failure().has_value(), at_fault, deadline_.passed()};
    world.all_reduce(notes, Reduction::max);
    const auto [any_running, any_failure, any_fault, overdue] = notes;
    result.clean = any_running == 0 && any_failure == 0;
    if (any_running == 0) return;
    if (any_failure != 0) {
      if (overdue == 0 && ++rounds_since_failure <= (any_fault != 0 ? kRoundsAfterFault : kRoundsAfterConsequence))
        continue;
      if (any_fault == 0 && world.any(job.failure() && job.failure()->gave_up_waiting))
        job.overrun("the timeout of its peers' process group");
      return;
    } else if (overdue != 0) {
      result.timed_out = true;
      job.overrun(fmt::format("timeouts.compile ({:g} s)", context_.config.timeouts.of(Phase::compile).count()));
      result.clean = !world.any(job.failure().has_value());  // the last jobs may have got through just now
      return;
    } else if (pass.mode != AgentMode::replay) {
      spread_pauses(world, job, paused);
    }
  }
}

/// Where every rank that failed points at another, the culprit is one that left them. If none did, as in a deadlock,
/// they are all that there is to name.
void PassRunner::find_culprit(const RehearsedJob& job, PassResult& result) const {
  const Communicator& world = context_.cluster.world();
  if (world.any(result.failure && result.failure->fault != Fault::consequence)) return;
  const Fault fault = result.timed_out ? Fault::timeout : Fault::own;
  if (!world.any(job.left_early())) {
    if (result.failure) result.failure->fault = fault;
  } else if (job.left_early()) {
    result.failure = {fault, fmt::format("the job exited with status 0 after {}, while its peers still needed it",
                                         counted(job.account().steps, "step"))};
  }
}

PassResult PassRunner::run(const Pass& pass, bool keep) {
  const Cluster& cluster = context_.cluster;
  const auto start = Deadline::Clock::now();
  context_.journal.progress(pass.name + ": starting");
  Stage stage;
  ChildSpec spec = set_stage(stage);
  const Rendezvous rendezvous(cluster);
  for (const auto& [name, value] : rendezvous.variables()) spec.site.variables[name] = value;

  PassResult result;
  SandboxView view{spec.sandbox, context_.site.folder, context_.config.job.overlay, scratch_ / "inputs"};
  view.discarded.push_back(view.folder);
  RehearsedJob job(std::move(spec), pass, context_.config.job, scratch_, folder_, cluster.rank());
  attend(job, pass, result);
  result.failure = job.failure();
  if (!result.clean) find_culprit(job, result);
  if (!result.clean && view.holder != 0 && cluster.node_count() > 1)
    explain_unseen_writes(cluster, view, result.failure);
  job.stop();
  result.account = job.account();

  cluster.node().barrier();
  stage.sandbox.reset();
  if (stage.cache && result.clean && keep) stage.cache->install();
  result.seconds = Seconds(Deadline::Clock::now() - start).count();
  return result;
}

}  // namespace preheat
