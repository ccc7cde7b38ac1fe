#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "preheat/cache/local_cache.hpp"

namespace preheat {

struct StagedFolder {
  std::string variable;
  fs::path real;
  fs::path staged;
};

/// A private view of a node's cache for compilers to write into. It starts with every sound entry: as a hard link,
/// or as a copy where the tool may rewrite it. The real cache changes only through install().
class StagedCache {
 public:
  /// The cache must have been prepared.
  explicit StagedCache(const LocalCache& cache);
  StagedCache(StagedCache&&) noexcept;
  ~StagedCache();

  /// One for each variable, so two can name the same folders. Bind `staged` over `real`, or point the variable at it.
  std::vector<StagedFolder> folders() const;

  /// Moves each new whole entry into the real cache by rename, and returns how many. An entry that is already there
  /// stays, unless it is damaged, or its tool rewrote it in this view and nobody else has since. Call it once, after
  /// the compilers have ended.
  int64_t install();

 private:
  struct View;
  std::unique_ptr<View> view_;
};

}  // namespace preheat
