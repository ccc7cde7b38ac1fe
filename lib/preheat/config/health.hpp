#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <map>
#include <string>

#include "preheat/config/setting.hpp"

namespace preheat {

/// The `health` section. Sizes are in bytes. The defaults fail only a node on which no job could run.
struct HealthConfig {
  int64_t min_free_disk = 256 << 20;  ///< Where `cache.local` is.
  int64_t min_free_memory = 256 << 20;
  int64_t min_free_shm = 16 << 20;
  int64_t min_open_files = 1024;
  int64_t min_locked_memory = 0;
  Seconds max_clock_skew{30};

  int64_t message_size = 1 << 20;  ///< Of the transfers that measure bandwidth.
  int64_t iterations = 4;          ///< Of each timed collective.
  double slow_factor = 4;          ///< A link or a rank that is this many times slower than its peers fails.

  // By group: the name of an axis, or "link" for a pair of nodes. A group that is not listed has no limit.
  std::map<std::string, double> min_bandwidth;  ///< Bytes a second.
  std::map<std::string, double> max_latency;    ///< Seconds.
};

HealthConfig read_health(const Setting& section);
void to_json(nlohmann::json& out, const HealthConfig& section);
void from_json(const nlohmann::json& in, HealthConfig& section);

}  // namespace preheat
