#include "preheat/cache/store/store.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "preheat/cache/trust.hpp"
#include "preheat/report/rank_record.hpp"

namespace preheat {
namespace {

/// A live job writes to its incoming file far more often than this.
constexpr double kAbandonedAfterSeconds = 3600;

std::vector<fs::path> paths_in(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator item(folder, error); !error && item != fs::directory_iterator(); item.increment(error)) {
    paths.push_back(item->path());
  }
  if (error && error.value() != ENOENT && error.value() != ESTALE) {
    throw std::system_error(error, "cannot list " + folder.string());
  }
  std::ranges::sort(paths);
  return paths;
}

bool forbids_writing(const std::error_code& error) {
  return error.value() == EROFS || error.value() == EACCES || error.value() == EPERM;
}

}  // namespace

Store::Store(fs::path top, bool allow_other_writers)
    : top_(std::move(top)), root_(top_ / "v1"), allow_other_writers_(allow_other_writers) {
  for (const fs::path& folder : {top_, root_, caches(), records(), incoming()}) check_trust(folder);
}

void Store::check_trust(const fs::path& folder) const {
  const bool out_of_reach = folder != top_ && (inherited_mode(top_) & 011) == 0;
  if (!allow_other_writers_ && !out_of_reach) require_trusted(folder);
}

std::vector<std::string> Store::cache_ids() const {
  std::vector<std::string> ids;
  for (const fs::path& path : paths_in(caches())) {
    if (std::error_code error; fs::is_directory(fs::symlink_status(path, error))) ids.push_back(path.filename());
  }
  return ids;
}

std::vector<fs::path> Store::packs(const std::string& id) const {
  check_trust(caches() / id);
  std::vector<fs::path> paths = paths_in(caches() / id);
  std::erase_if(paths, [](const fs::path& path) { return path.extension() != ".pack"; });
  return paths;
}

bool Store::writable() const {
  // The mode is read too, so that `chmod a-w` holds for root.
  struct stat status{};
  if (::stat(top_.c_str(), &status) != 0 || (status.st_mode & S_IWUSR) == 0) return false;
  return ::access(top_.c_str(), W_OK) == 0 && (::access(incoming().c_str(), W_OK) == 0 || errno == ENOENT);
}

bool Store::create() const {
  try {
    make_folders(top_);
    check_trust(top_);
    if (!writable()) return false;
    make_folders(incoming(), inherited_mode(top_));
  } catch (const std::system_error& error) {
    if (forbids_writing(error.code())) return false;
    throw;
  }
  return true;
}

void Store::put(const fs::path& file, std::string_view bytes) const {
  IncomingFile draft(*this);
  draft.write(bytes);
  draft.commit(file);
}

void Store::mark_used(const Fingerprint& fingerprint) const {
  const fs::path file = label(fingerprint.id());
  const bool touched = ::utimensat(AT_FDCWD, file.c_str(), nullptr, 0) == 0;
  if (!touched || read_file(file) != fingerprint.text()) put(file, fingerprint.text());
}

void Store::set_aside(const fs::path& file, const Descriptor& opened) const {
  struct stat named{};
  struct stat held{};
  if (::stat(file.c_str(), &named) != 0 || ::fstat(opened.get(), &held) != 0 || named.st_ino != held.st_ino) return;
  make_folders(damaged(), inherited_mode(top_));
  if (std::rename(file.c_str(), (damaged() / file.filename()).c_str()) != 0 && errno != ENOENT) {
    throw_errno("set aside", file);
  }
}

uint64_t Store::sweep() const {
  uint64_t freed = 0;
  for (const StoredFile& file : stored_files(incoming())) {
    if (wall_time() - file.modified > kAbandonedAfterSeconds && ::unlink(file.path.c_str()) == 0) freed += file.size;
  }
  return freed;
}

IncomingFile::IncomingFile(const Store& store)
    : mode_(inherited_mode(store.top())), path_(store.incoming() / unique_token()) {
  make_folders(store.incoming(), mode_);
  file_ = open_file(path_, O_WRONLY | O_CREAT | O_EXCL, 0600);
  ::fchmod(file_.get(), mode_ & 0666);
}

IncomingFile::~IncomingFile() {
  if (file_) ::unlink(path_.c_str());
}

void IncomingFile::commit(const fs::path& destination) {
  // A network file system may tell of a full disk no sooner than this.
  if (::fsync(file_.get()) != 0 && errno != EINVAL) throw_errno("write", path_);
  // A trim removes a folder that it has emptied, and can do so again before the next try.
  for (int tries = 0; std::rename(path_.c_str(), destination.c_str()) != 0; ++tries) {
    if (errno != ENOENT || tries == 8) throw_errno("commit", destination);
    make_folders(destination.parent_path(), mode_);
  }
  file_.close();
}

std::optional<StoredFile> stored_file(const fs::path& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  const double modified =
      static_cast<double>(status.st_mtim.tv_sec) + static_cast<double>(status.st_mtim.tv_nsec) / 1e9;
  return StoredFile{path, static_cast<uint64_t>(status.st_size), modified};
}

std::vector<StoredFile> stored_files(const fs::path& folder) {
  std::vector<StoredFile> files;
  for (const fs::path& path : paths_in(folder)) {
    if (auto file = stored_file(path)) files.push_back(*std::move(file));
  }
  return files;
}

}  // namespace preheat
