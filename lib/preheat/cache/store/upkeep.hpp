#pragma once

// What `preheat cache` does. All of it is safe while jobs use the store.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "preheat/cache/store/store.hpp"
#include "preheat/config/setting.hpp"

namespace preheat {

struct CacheSummary {
  std::string id;
  Fingerprint fingerprint;                 ///< Without fields if the cache's label is missing or damaged.
  std::map<std::string, int64_t> entries;  ///< By tool.
  int64_t files = 0;
  int64_t packs = 0;
  uint64_t bytes = 0;  ///< As restored.
  uint64_t stored_bytes = 0;
  double last_used = 0;  ///< Seconds since the epoch.
};

struct StoreSummary {
  std::vector<CacheSummary> caches;  ///< The last to be used comes first.
  int64_t records = 0;
  int64_t set_aside = 0;
  uint64_t stored_bytes = 0;  ///< Of everything in the store.
};

StoreSummary summarize_store(const Store& store);

struct Verification {
  int64_t packs = 0;
  int64_t entries = 0;  ///< That are sound.
  int64_t records = 0;
  std::map<fs::path, std::string> damage;
  std::map<fs::path, std::string> unreadable;
};

/// Reads every byte. With `repair`, it sets damaged files aside and keeps the sound entries in them.
Verification verify_store(const Store& store, bool repair);

struct TrimLimits {
  std::optional<uint64_t> max_size;
  std::optional<Seconds> older_than;
};

struct Trimmed {
  int64_t packs = 0;
  int64_t records = 0;
  uint64_t freed_bytes = 0;
  uint64_t stored_bytes = 0;  ///< What is left.
};

/// Removes what was set aside or abandoned; then caches and records that have gone unused for too long; then, while
/// the store is too large, the oldest pack of the cache that has gone unused for longest.
Trimmed trim_store(const Store& store, const TrimLimits& limits);

}  // namespace preheat
