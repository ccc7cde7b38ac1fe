#pragma once

#include <string>
#include <vector>

#include "preheat/cache/entry.hpp"
#include "preheat/files/files.hpp"

namespace preheat {

enum class Condition {
  whole,
  unfinished,  ///< Something is writing it, or began and may yet finish.
  broken,      ///< Nothing is writing it, and it is cut short.
};

/// Reads entries from a node's disk, where other processes may be changing them. Throws for a disk error.
class EntryReader {
 public:
  /// Fills in the digests of the entry at `place`, and judges it by its files' own formats.
  Condition inspect(Entry& entry, const std::string& place);

  /// Gives the entry to the sink. Returns false if it has gone, or no longer has its digests.
  bool send(const Entry& entry, const std::string& place, EntrySink& sink);

 private:
  std::string_view read_some(const Descriptor& file, uint64_t limit, const std::string& path);
  Condition inspect_file(EntryFile& file, const std::string& path);

  std::vector<char> buffer_ = std::vector<char>(256 << 10);
  Hasher hasher_;
  ContentCheck check_;
};

}  // namespace preheat
