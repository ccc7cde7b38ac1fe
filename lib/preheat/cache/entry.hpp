#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "preheat/cache/bytes.hpp"

namespace preheat {

struct EntryFile {
  std::string path;  ///< Inside the entry. Empty if the entry is this file itself.
  uint64_t size = 0;
  int64_t modified = 0;  ///< Nanoseconds since the epoch. It travels with the file, since build tools compare it.
  bool executable = false;
  Digest digest;

  /// Where this file is, if its entry is at `place`.
  std::string under(const std::string& place) const { return path.empty() ? place : place + '/' + path; }
};

/// What is kept, sent and installed as one: a file, or a folder whose files come from one build.
struct Entry {
  std::string name;              ///< The tool's name, then the path in its cache: "triton/7FQ2".
  std::vector<EntryFile> files;  ///< At least one, sorted by path.

  /// The path in the tool's cache.
  std::string_view path() const { return std::string_view(name).substr(name.find('/') + 1); }
  bool is_folder() const { return !files.front().path.empty(); }
  uint64_t size() const;
  /// The time of its newest file.
  int64_t modified() const;
  /// Tells one build from another. Times are no part of it.
  Digest digest() const;
  /// Whether both have the same files, by their paths, sizes and times.
  bool looks_like(const Entry& other) const;
};

void write_entry(ByteWriter& out, const Entry& entry);
/// Throws DamagedData for a malformed entry, and for one with a path that could lead out of its folder.
Entry read_entry(ByteReader& in);

/// Takes in entries, one at a time and in pieces, so that none has to fit in memory.
class EntrySink {
 public:
  EntrySink() = default;
  EntrySink(const EntrySink&) = delete;
  EntrySink& operator=(const EntrySink&) = delete;
  virtual ~EntrySink() = default;

  virtual void begin(const Entry& entry) = 0;
  /// More of the entry's content, which is that of its files in their order.
  virtual void write(std::string_view bytes) = 0;
  /// `whole` is false if the source could not give all of the entry, or found it changed.
  virtual void end(bool whole) = 0;
};

/// Follows an entry's content from file to file, and checks each against its digest.
class ContentCheck {
 public:
  /// The entry must outlive its check.
  void begin(const Entry& entry);
  void add(std::string_view bytes);
  /// Whether exactly the entry's content was added.
  bool passed() const { return sound_ && next_ == entry_->files.size(); }

 private:
  void close_full_files();

  const Entry* entry_ = nullptr;
  size_t next_ = 0;
  uint64_t filled_ = 0;
  bool sound_ = true;
  Hasher hasher_;
};

}  // namespace preheat
