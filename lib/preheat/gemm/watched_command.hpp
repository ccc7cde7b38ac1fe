#pragma once

#include <string>

#include "preheat/config/gemm.hpp"
#include "preheat/process/child.hpp"

namespace preheat {

struct CommandEnd {
  std::string problem;  ///< "exited with status 3"; empty if it succeeded.
  bool timed_out = false;
};

/// Runs a command in a process group of its own, and copies its output as it comes to `log`, and to standard error
/// under `label`. At a crash marker or the time limit all its processes get SIGTERM, and 10 s later SIGKILL.
CommandEnd run_watched(ChildSpec spec, const FallbackConfig& limits, const fs::path& log, const std::string& label);

}  // namespace preheat
