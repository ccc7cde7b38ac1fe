#pragma once

#include <memory>
#include <optional>

#include "preheat/cache/drafts.hpp"
#include "preheat/cache/staged_cache.hpp"
#include "preheat/device/phase_context.hpp"
#include "preheat/process/sandbox.hpp"
#include "preheat/rehearsal/rehearsed_job.hpp"

namespace preheat {

struct PassResult {
  bool clean = false;      ///< The job got through on every rank. The same on all ranks.
  bool timed_out = false;  ///< The phase's limit has passed. The same on all ranks.
  Account account;
  std::optional<Failure> failure;  ///< This rank's own.
  double seconds = 0;
};

/// Runs the user's job on all ranks, one pass at a time. Every method is collective over the world.
class PassRunner {
 public:
  /// The cache must have been prepared. `shared` is what env.sh holds.
  PassRunner(const PhaseContext& context, RunFolder folder, const LocalCache& cache, Environment shared);

  /// Each pass starts from the same files. If `keep`, what a clean one compiled is installed in its node's cache.
  /// Throws UsageError where there can be no sandbox.
  PassResult run(const Pass& pass, bool keep);

  /// This rank's folder for the agent's files.
  const fs::path& scratch() const { return scratch_; }

 private:
  /// What a node's children share in one pass. Its leader holds it.
  struct Stage {
    std::optional<StagedCache> cache;
    std::optional<Sandbox> sandbox;
  };

  ChildSpec set_stage(Stage& stage) const;
  std::vector<MountRule> mount_rules(const StagedCache& staged) const;
  void attend(RehearsedJob& job, const Pass& pass, PassResult& result) const;
  void find_culprit(const RehearsedJob& job, PassResult& result) const;

  const PhaseContext& context_;
  RunFolder folder_;
  const LocalCache& cache_;
  Environment shared_;
  Deadline deadline_;
  Drafts drafts_;
  fs::path scratch_;
};

}  // namespace preheat
