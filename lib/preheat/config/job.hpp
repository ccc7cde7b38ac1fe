#pragma once

#include <nlohmann/json_fwd.hpp>

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace preheat {

class Setting;

/// What will start the real job. It decides which variables, besides torchrun's, tell a rank its place.
enum class Launcher { automatic, torchrun, mpirun, srun };

inline constexpr std::array<std::string_view, 4> kLauncherNames = {"auto", "torchrun", "mpirun", "srun"};

/// The `job` section: the user's command, and how to rehearse it.
struct JobConfig {
  std::vector<std::string> command;
  int64_t steps = 4;                            ///< Optimizer steps in each pass. 0 runs the job to its end.
  int64_t calls = 0;                            ///< Calls of any one compiled function in each pass. 0 sets no limit.
  std::vector<std::filesystem::path> writable;  ///< Writes here are real.
  std::vector<std::filesystem::path> overlay;   ///< Writes here are discarded, like those in the job's folder.
  bool sandbox = true;
  Launcher launcher = Launcher::automatic;
  bool trackers = false;                     ///< Experiment trackers stay on.
  int64_t tape_budget = 128 << 20;           ///< Bytes, on each rank.
  int64_t compile_memory = 1 << 30;          ///< The bytes that one run of a compiler is taken to need.
  std::optional<double> gradient_tolerance;  ///< The relative difference from eager past which a run fails.
};

JobConfig read_job(const Setting& section);
void to_json(nlohmann::json& out, const JobConfig& section);
void from_json(const nlohmann::json& in, JobConfig& section);

}  // namespace preheat
