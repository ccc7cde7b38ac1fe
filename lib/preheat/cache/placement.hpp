#pragma once

#include <set>
#include <string>

#include "preheat/cache/ledger.hpp"

namespace preheat {

/// Renames whole entries from draft folders into a node's cache, and vouches for them. A job that is reading the
/// cache sees each entry complete or not at all. No link in the cache is followed.
class Placement {
 public:
  enum class Source {
    mixed,         ///< The draft folders hold other things too.
    only_entries,  ///< Everything in them is to be placed, so a folder that the cache lacks moves in one rename.
  };

  Placement(const LocalCache& cache, Source source);

  /// Moves the entry out of `draft`, which is laid out as its tool's cache. What already has its name stays, unless
  /// that looks like `replaceable`. Returns whether the entry went in.
  bool place(const Entry& entry, const fs::path& draft, const Entry* replaceable);
  void finish() { ledger_.save(); }

 private:
  enum class Way { open, blocked, carried };

  Way open_way(const Entry& entry, const ToolCache& tool, const fs::path& draft);

  const LocalCache& cache_;
  Source source_;
  unsigned mode_;
  Ledger ledger_;
  std::set<std::string> present_;  ///< Folders of the cache that are known to be real ones.
  std::set<std::string> carried_;  ///< Folders that moved in with all that they hold.
};

}  // namespace preheat
