#pragma once

#include <map>
#include <string>

#include "preheat/cache/entry.hpp"
#include "preheat/cache/local_cache.hpp"

namespace preheat {

/// A node's record of the entries that are known to have been sound, as they were then. It is how damage is told from
/// another build. While one is open, other runs on the node wait to open theirs, but not for ever: losing a ledger or
/// a change to it costs only work.
class Ledger {
 public:
  explicit Ledger(const LocalCache& cache);

  const std::map<std::string, Entry>& entries() const { return entries_; }
  void vouch_for(const Entry& entry);
  void forget(const std::string& name);
  /// Writes the changes, if there are any.
  void save();

 private:
  fs::path file_;
  Descriptor lock_;
  std::map<std::string, Entry> entries_;
  bool changed_ = false;
};

}  // namespace preheat
