#pragma once

#include <map>

#include "preheat/cache/tool_cache.hpp"

namespace preheat {

/// One piece of work's private folders, from which entries are renamed into the caches. They go when this does, or,
/// if the process is killed, at the next sweep.
class Drafts {
 public:
  Drafts() = default;
  Drafts(const Drafts&) = delete;
  Drafts& operator=(const Drafts&) = delete;
  ~Drafts();

  /// The folder that stands in for this cache's. It is made on first use.
  const fs::path& of(const ToolCache& cache);

 private:
  struct Claim {
    fs::path folder;
    Descriptor lock;  ///< Tells a sweep that the owner lives. The kernel releases it, however the owner ends.
  };

  static Claim claim(const fs::path& parent);

  std::map<fs::path, Claim> claims_;
  std::map<std::string, fs::path> folders_;
};

/// Removes the drafts in `parent` whose owners are dead.
void sweep_drafts(const fs::path& parent);

}  // namespace preheat
