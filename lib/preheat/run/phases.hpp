#pragma once

#include <memory>
#include <optional>

#include "preheat/cache/fingerprint.hpp"
#include "preheat/cache/local_cache.hpp"
#include "preheat/cache/store_phases.hpp"
#include "preheat/device/phase_context.hpp"
#include "preheat/manifest/memory.hpp"
#include "preheat/report/run_folder.hpp"
#include "preheat/run/request.hpp"
#include "preheat/stage/torch_phases.hpp"

namespace preheat {

/// What each phase does, and what one hands on to the next.
class Phases {
 public:
  Phases(const RunRequest& request, const PhaseContext& context, RunFolder folder);

  /// Collective.
  void run(Phase phase);

 private:
  void finish_setup();
  void compile();
  /// Collective. Empty if the rehearsal can be skipped.
  std::string reason_to_rehearse();
  void publish();
  /// Collective. Null, with the reason in the journal, unless every rank has LibTorch.
  TorchPhases* torch_phases();
  const Fingerprint& fingerprint();

  const RunRequest& request_;
  const PhaseContext& context_;
  RunFolder folder_;
  LocalCache cache_;
  Environment shared_;
  std::optional<Fingerprint> fingerprint_;
  std::optional<RestoreResult> restored_;
  std::optional<RehearsalMemory> memory_;
  bool rehearsed_ = false;
  std::unique_ptr<TorchPhases> torch_;
};

}  // namespace preheat
