#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "preheat/cache/fingerprint.hpp"
#include "preheat/files/files.hpp"

namespace preheat {

/// A store's folders, as docs/cache-store.md lays them out. Every change to a store is one rename or one unlink, so
/// it needs no lock, and any number of jobs may use it or die at any moment.
class Store {
 public:
  /// Creates nothing. Throws UntrustedFolder, unless other writers are allowed.
  Store(fs::path top, bool allow_other_writers);

  const fs::path& top() const { return top_; }
  fs::path caches() const { return root_ / "caches"; }
  fs::path records() const { return root_ / "records"; }
  fs::path incoming() const { return root_ / "incoming"; }
  fs::path damaged() const { return root_ / "damaged"; }
  /// The file that spells out the fingerprint with this id. Its time is when that cache was last used.
  fs::path label(const std::string& id) const { return caches() / id / "fingerprint"; }

  std::vector<std::string> cache_ids() const;
  std::vector<fs::path> packs(const std::string& id) const;

  /// Whether the store exists and may be changed.
  bool writable() const;
  /// Makes the store if it is missing, private to the user. Returns false if it is read-only.
  bool create() const;

  /// Creates or replaces a small file.
  void put(const fs::path& file, std::string_view bytes) const;
  /// Notes that the cache is in use, and mends its label.
  void mark_used(const Fingerprint& fingerprint) const;
  /// Moves a damaged file to where only a trim looks. Does nothing if the path now names another file than `opened`.
  void set_aside(const fs::path& file, const Descriptor& opened) const;
  /// Removes what killed jobs left in `incoming`, and returns its size.
  uint64_t sweep() const;

 private:
  void check_trust(const fs::path& folder) const;

  fs::path top_;
  fs::path root_;
  bool allow_other_writers_;
};

/// A file on its way into a store. It is removed unless it is committed.
class IncomingFile {
 public:
  explicit IncomingFile(const Store& store);
  IncomingFile(const IncomingFile&) = delete;
  IncomingFile& operator=(const IncomingFile&) = delete;
  ~IncomingFile();

  void write(std::string_view bytes) { write_all(file_, bytes, path_); }
  /// Waits for the bytes to reach the disk, then renames the file.
  void commit(const fs::path& destination);

 private:
  unsigned mode_;
  fs::path path_;
  Descriptor file_;
};

struct StoredFile {
  fs::path path;
  uint64_t size = 0;
  double modified = 0;  ///< Seconds since the epoch.
};

/// Nothing if there is no such file, as is usual when another job has just removed it.
std::optional<StoredFile> stored_file(const fs::path& path);
/// The plain files directly in a folder, by name; none if the folder is missing.
std::vector<StoredFile> stored_files(const fs::path& folder);

}  // namespace preheat
