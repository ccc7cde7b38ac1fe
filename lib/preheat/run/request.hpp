#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "preheat/config/config.hpp"

namespace preheat {

/// What the command line asks of a run.
struct RunRequest {
  enum class Mode { run, verify, check, gemm };

  Mode mode = Mode::run;
  std::filesystem::path config_file;  ///< Empty for the defaults.
  std::filesystem::path out = "preheat-run";
  std::vector<std::string> overrides;
  std::vector<std::string> command;  ///< Replaces job.command.
  std::vector<std::string> phases;   ///< Empty for all.
  bool force = false;                ///< Rehearse even if nothing has changed.
  /// A mistake in the command line. It is refused by a run, so that it is said once and outdates the last verdict.
  std::string mistake;
};

/// The config that the request comes to, in a world of this size (0: the smallest that fits). Throws UsageError, with
/// the place of the mistake.
Config resolve_config(const RunRequest& request, int world);

/// The phases that are asked for and have a configuration. Throws UsageError.
std::set<Phase> chosen_phases(const RunRequest& request, const Config& config);

}  // namespace preheat
