#pragma once

#include <string_view>
#include <vector>

#include "preheat/cache/tool_cache.hpp"
#include "preheat/process/environment.hpp"

namespace preheat {

/// The compilers' caches on a node's own disk. Several runs and jobs may use one at the same time.
class LocalCache {
 public:
  /// Touches no disk.
  explicit LocalCache(const CacheConfig& config);

  /// Creates what is missing, private to the user, and removes the drafts of dead runs. Throws UntrustedFolder for a
  /// folder that others own or can write to, unless the config allows that.
  void prepare() const;

  const fs::path& root() const { return root_; }
  /// What points every tool at this cache.
  Environment variables() const;

  const std::vector<ToolCache>& tools() const { return tools_; }
  /// The cache that an entry with this name belongs in; null if this config has none.
  const ToolCache* tool_of(std::string_view entry_name) const;

 private:
  fs::path root_;
  std::vector<ToolCache> tools_;
  bool allow_other_writers_;
};

}  // namespace preheat
