#include "preheat/cache/drafts.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "preheat/cache/trust.hpp"

namespace preheat {
namespace {

fs::path lock_of(const fs::path& folder) { return fs::path(folder).concat(".lock"); }

void discard(const fs::path& folder) {
  std::error_code error;
  fs::remove_all(folder, error);
  if (!error) fs::remove(lock_of(folder), error);
}

}  // namespace

Drafts::~Drafts() {
  for (const auto& [parent, held] : claims_) discard(held.folder);
}

Drafts::Claim Drafts::claim(const fs::path& parent) {
  make_folders(parent, inherited_mode(parent.parent_path()));
  for (;;) {
    const fs::path folder = parent / unique_token();
    Descriptor lock = open_file(lock_of(folder), O_RDWR | O_CREAT | O_EXCL, 0600);
    // A sweep can come between the lock's creation and its locking.
    const bool lost = ::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (lost || ::access(lock_of(folder).c_str(), F_OK) != 0) continue;
    make_folders(folder);
    return {folder, std::move(lock)};
  }
}

const fs::path& Drafts::of(const ToolCache& cache) {
  if (const auto found = folders_.find(cache.name); found != folders_.end()) return found->second;
  if (!claims_.contains(cache.drafts)) claims_.emplace(cache.drafts, claim(cache.drafts));
  const fs::path folder =
      claims_.at(cache.drafts).folder / (cache.name.starts_with('$') ? "listed" : "") / cache.folder.filename();
  make_folders(folder);
  return folders_.emplace(cache.name, folder).first->second;
}

void sweep_drafts(const fs::path& parent) {
  for (const std::string& name : names_in_folder(parent)) {
    fs::path file = parent / name;
    if (file.extension() != ".lock") continue;
    const Descriptor lock(::open(file.c_str(), O_RDWR | O_CLOEXEC));
    if (lock && ::flock(lock.get(), LOCK_EX | LOCK_NB) == 0) discard(file.replace_extension());
  }
}

}  // namespace preheat
