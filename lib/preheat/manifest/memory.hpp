#pragma once

#include <optional>
#include <string>

#include "preheat/cache/fingerprint.hpp"
#include "preheat/cache/local_cache.hpp"
#include "preheat/device/phase_context.hpp"
#include "preheat/manifest/identity.hpp"
#include "preheat/report/run_folder.hpp"

namespace preheat {

/// What the store remembers of this job's last proven rehearsal, and what it is to remember of this one. The manifest
/// itself is on rank 0 alone; every node compares its own files with it.
class RehearsalMemory {
 public:
  /// `variables` is what the job gets on every node. `fingerprint` is read on leaders. Collective.
  RehearsalMemory(const PhaseContext& context, RunFolder folder, const LocalCache& cache,
                  const Fingerprint& fingerprint, Environment variables);

  /// Collective. Why the job must be rehearsed, by its inputs alone; empty if nothing has changed.
  std::string find_change();
  /// On rank 0, the snapshot that the remembered proof had.
  std::string snapshot() const { return remembered_ ? remembered_->snapshot : ""; }
  /// For a run that skips the rehearsal: puts the remembered manifest in the run folder.
  void reuse();

  /// Collective. Makes this run's manifest from the agent's files in each rank's `scratch` folder, and puts it in the
  /// run folder. `whole` says that the agent watched the job through all passes.
  void collect(const fs::path& scratch, bool whole);
  /// Stores the collected manifest, for a rehearsal that passed and whose entries the snapshot holds.
  void keep(const std::string& snapshot);

 private:
  std::vector<std::string> keys() const;
  std::string changed_input() const;
  std::set<std::string> own_notes(const fs::path& scratch) const;
  void add_states(const std::set<std::string>& names);

  const PhaseContext& context_;
  RunFolder folder_;
  const Fingerprint& fingerprint_;
  Environment variables_;
  Incidentals incidentals_;
  std::vector<fs::path> ignored_;   ///< Preheat's own files and folders, with all that they hold.
  std::vector<fs::path> unlisted_;  ///< Those, and the folders that hold them, where the job's files may lie too.
  double started_ = wall_time();
  Manifest current_;
  std::optional<Manifest> remembered_;
  std::string edited_meanwhile_;
};

}  // namespace preheat
