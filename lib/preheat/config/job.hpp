#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace preheat {

class Setting;

/// The `job` section: the user's command, and how to rehearse it.
struct JobConfig {
  std::vector<std::string> command;
  int64_t steps = 4;                            ///< Optimizer steps in each pass. 0 runs the job to its end.
  std::vector<std::filesystem::path> writable;  ///< Writes here are real.
  std::vector<std::filesystem::path> overlay;   ///< Writes here are discarded, like those in the job's folder.
  bool sandbox = true;
};

JobConfig read_job(const Setting& section);
void to_json(nlohmann::json& out, const JobConfig& section);
void from_json(const nlohmann::json& in, JobConfig& section);

}  // namespace preheat
