#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "preheat/config/batch.hpp"
#include "preheat/config/cache.hpp"
#include "preheat/config/capture.hpp"
#include "preheat/config/error.hpp"
#include "preheat/config/gemm.hpp"
#include "preheat/config/health.hpp"
#include "preheat/config/job.hpp"
#include "preheat/config/model.hpp"
#include "preheat/config/parallel.hpp"
#include "preheat/config/timeouts.hpp"

namespace preheat {

/// A run can be planned for xla, but not run on it.
enum class DeviceChoice { automatic, cpu, cuda, xla };

/// A whole config, checked, with its defaults filled in and its paths absolute.
struct Config {
  DeviceChoice device = DeviceChoice::automatic;
  ParallelConfig parallel;
  JobConfig job;
  CacheConfig cache;
  HealthConfig health;
  std::optional<ModelConfig> model;
  std::optional<BatchConfig> batch;
  std::optional<CaptureConfig> capture;
  std::optional<GemmConfig> gemm;
  Timeouts timeouts;
  std::map<std::string, std::string> origins;  ///< Where each key was written.

  /// The error's message, led by the file and line of the key that it blames, if that key was written anywhere.
  std::string locate(const UsageError& error) const;
};

/// Reads `file` (none if empty) and applies the "key.path=value" overrides. Throws UsageError.
Config load_config(const std::filesystem::path& file, const std::vector<std::string>& overrides = {});
Config read_config(const Setting& root);
/// The time limits alone. Unlike the whole config, they never need a model's files, so every rank can read them.
Timeouts load_timeouts(const std::filesystem::path& file, const std::vector<std::string>& overrides);

/// The form in which rank 0 sends the config to the others.
std::string encode_config(const Config& config);
Config decode_config(const std::string& bytes);

}  // namespace preheat
