#include "preheat/rehearsal/rehearsal.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <array>

#include "preheat/cache/sharing.hpp"
#include "preheat/rehearsal/gradient_check.hpp"
#include "preheat/report/folding.hpp"

namespace preheat {
namespace {

const Pass kRecord{"record", AgentMode::record};
const Pass kReplay{"replay", AgentMode::replay};
const Pass kFallback{"warm", AgentMode::live};
const Pass kProve{"prove", AgentMode::live};
const Pass kProveAgain{"prove-again", AgentMode::live};
const Pass kVerify{"verify", AgentMode::live};

std::string first_compiled(const Account& account) {
  return account.graphs_compiled.empty() ? "the kernel " + account.kernels_built.front()
                                         : account.graphs_compiled.front();
}

bool uses_compiler(const Account& account) {
  return account.graphs_loaded + account.compilations() > 0 || account.loaded_triton_kernel;
}

}  // namespace

Rehearsal::Rehearsal(const PhaseContext& context, const RunFolder& folder, const LocalCache& cache,
                     const Fingerprint& fingerprint, const Environment& shared)
    : context_(context), cache_(cache), fingerprint_(fingerprint), runner_(context, folder, cache, shared) {
  context_.journal.state("compile.rehearsed", true);
}

std::vector<const Pass*> Rehearsal::passes() {
  return {&kRecord, &kReplay, &kFallback, &kProve, &kProveAgain, &kVerify};
}

PassResult Rehearsal::run(const Pass& pass, bool keep) {
  PassResult result = runner_.run(pass, keep);
  const int64_t graphs = std::ssize(result.account.graphs_compiled);
  const int64_t kernels = std::ssize(result.account.kernels_built);
  context_.journal.count("compile.graphs_compiled", graphs);
  context_.journal.count("compile.kernels_built", kernels);
  graphs_compiled_ += graphs;
  kernels_built_ += kernels;
  seconds_.emplace_back(pass.name, std::round(result.seconds * 1000) / 1000);
  if (context_.cluster.rank() == 0) {
    nlohmann::json passes = nlohmann::json::array();
    for (const auto& [name, seconds] : seconds_) passes.push_back({{"name", name}, {"seconds", seconds}});
    context_.journal.state("compile.passes", passes);
  }
  return result;
}

bool Rehearsal::got_through(const Pass& pass, const PassResult& result) {
  if (result.failure) {
    context_.journal.fail(pass.name, result.failure->detail, result.failure->fault, result.failure->excerpt);
  } else if (!result.clean) {
    context_.journal.skip(pass.name, "ended because the job failed on another rank");
  }
  return result.clean;
}

bool Rehearsal::compiles_something(const PassResult& result) {
  if (context_.cluster.world().any(uses_compiler(result.account))) return true;
  context_.journal.fail("graphs",
                        "the job compiled nothing on any rank: it ran no torch.compile graph with the inductor "
                        "back end; turn its compilation on, or raise job.steps if that starts later");
  return false;
}

bool Rehearsal::proves_something(const Pass& pass, const PassResult& result) {
  if (!got_through(pass, result)) return false;
  if (context_.cluster.world().any(result.account.called || uses_compiler(result.account))) return true;
  context_.journal.fail(pass.name,
                        "the job ran nothing compiled in this pass, so nothing is proven; if it resumes from what an "
                        "earlier pass wrote, let the sandbox discard that: list the folder in job.overlay");
  return false;
}

bool Rehearsal::share() {
  if (context_.cluster.node_count() > 1) {
    context_.journal.progress("sharing");
    const std::string error = share_entries(context_.cluster, cache_, fingerprint_);
    if (!error.empty()) context_.journal.fail("share", error);
  }
  return context_.cluster.world().all(!context_.journal.failed());
}

bool Rehearsal::record() {
  Journal& journal = context_.journal;
  const Communicator& world = context_.cluster.world();
  const PassResult result = run(kRecord, true);
  if (!got_through(kRecord, result)) return false;
  const Account& account = result.account;
  const std::string steps = counted(account.steps, "eager step");
  const bool stepless = !world.any(account.steps > 0 || account.paused) && context_.config.job.steps > 0;
  if (stepless) {
    journal.warn(kRecord.name,
                 "the job took no optimizer step, so each pass runs it to its end; set job.calls to end it "
                 "sooner, or job.steps to 0 if that is as it should be");
  } else if (account.held && account.has_optimizer && context_.config.job.calls == 0) {
    journal.warn(kRecord.name,
                 "only " + steps + ", since other ranks had taken theirs; raise job.steps if it needs more");
  } else {
    journal.pass(kRecord.name, account.held ? steps + ", then waited for a rank that had finished" : steps);
  }
  check_gradients_are_finite(world, account, "eager", journal);
  return world.all(!journal.failed());
}

bool Rehearsal::compile_all_stages() {
  Journal& journal = context_.journal;
  PassResult result = run(kReplay, true);
  const Pass* pass = &kReplay;
  if (!result.clean && !result.timed_out) {
    // The tape may be at fault. With real communication the stages take turns, but the job either runs or is at fault.
    if (result.failure && result.failure->fault != Fault::consequence) {
      journal.warn(kReplay.name,
                   result.failure->detail + "; so it was compiled with real communication, which is slower");
    }
    pass = &kFallback;
    result = run(kFallback, true);
  }
  if (!got_through(*pass, result) || !compiles_something(result)) return false;
  journal.pass(pass->name, fmt::format("compiled {}; loaded {}", result.account.compiled_text(),
                                       counted(result.account.graphs_loaded, "graph")));
  return true;
}

void Rehearsal::judge_proof(const PassResult& result) {
  const Account& account = result.account;
  if (account.compilations() > 0) {
    context_.journal.fail(kProve.name, fmt::format("the job compiled {}, starting with {}", account.compiled_text(),
                                                   first_compiled(account)));
    return;
  }
  context_.journal.count("compile.graphs_retraced", account.graphs_retraced);
  std::string detail = fmt::format("loaded {} and compiled nothing in {}", counted(account.graphs_loaded, "graph"),
                                   counted(account.steps, "step"));
  if (account.graphs_retraced > 0) {
    detail += fmt::format("; PyTorch traces {} again at every start", counted(account.graphs_retraced, "graph"));
  }
  context_.journal.pass(kProve.name, detail);
}

void Rehearsal::sum_up() {
  std::array<int64_t, 2> totals = {graphs_compiled_, kernels_built_};
  context_.cluster.world().all_reduce(totals, Reduction::sum);
  if (context_.cluster.rank() != 0) return;
  std::vector<std::string> passes;
  for (const auto& [name, seconds] : seconds_) passes.push_back(fmt::format("{} {:.0f} s", name, seconds));
  context_.journal.state("compile.summary", fmt::format("{}, {} ({})", counted(totals[0], "graph"),
                                                        counted(totals[1], "kernel"), fmt::join(passes, ", ")));
}

void Rehearsal::warm() {
  if (!record() || !compile_all_stages() || !share()) return;

  PassResult proof = run(kProve, true);
  if (!proves_something(kProve, proof)) return;
  check_gradients_agree(context_.cluster.world(), proof.account, context_.config.job.gradient_tolerance,
                        context_.journal);
  if (!share()) return;
  if (context_.cluster.world().any(proof.account.compilations() > 0)) {
    if (proof.account.compilations() > 0) {
      context_.journal.warn("second proof",
                            "real communication reached what the tape did not: " + first_compiled(proof.account));
    }
    proof = run(kProveAgain, true);
    if (!proves_something(kProveAgain, proof) || !share()) return;
  }
  judge_proof(proof);
  sum_up();
}

void Rehearsal::verify() {
  const PassResult proof = run(kVerify, false);
  if (!got_through(kVerify, proof) || !compiles_something(proof)) return;
  check_gradients_are_finite(context_.cluster.world(), proof.account, "compiled", context_.journal);
  judge_proof(proof);
  sum_up();
}

}  // namespace preheat
