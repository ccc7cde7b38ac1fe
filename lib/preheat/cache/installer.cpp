#include "preheat/cache/installer.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "preheat/cache/listing.hpp"
#include "preheat/cache/placement.hpp"
#include "preheat/cache/triton_groups.hpp"
#include "preheat/cache/trust.hpp"

namespace preheat {
namespace {

void set_time(const Descriptor& file, int64_t modified) {
  const std::array<timespec, 2> times = {timespec{.tv_nsec = UTIME_OMIT},
                                         timespec{modified / 1'000'000'000, modified % 1'000'000'000}};
  ::futimens(file.get(), times.data());
}

}  // namespace

bool has_place_for(const LocalCache& cache, const Entry& entry) {
  const ToolCache* tool = cache.tool_of(entry.name);
  if (tool == nullptr) return false;
  const std::string_view path = entry.path();
  for (size_t end = path.find('/'); end != std::string_view::npos; end = path.find('/', end + 1)) {
    if (tool->role(path.substr(0, end), true) != ToolCache::Role::container) return false;
  }
  return tool->role(path, entry.is_folder()) == ToolCache::Role::entry;
}

Installer::Installer(const LocalCache& cache) : cache_(cache), mode_(inherited_mode(cache.root()) & 0777) {}

void Installer::begin(const Entry& entry) {
  place_.clear();
  if (!has_place_for(cache_, entry)) return;
  const fs::path& draft = drafts_.of(*cache_.tool_of(entry.name));
  folders_.insert(draft.native());
  entry_ = entry;
  place_ = place_of(entry, draft);
  check_.begin(entry_);
  next_file_ = 0;
  left_ = 0;
  open_next_files();
}

bool Installer::make_parents(const std::string& path) {
  const std::string_view parent = std::string_view(path).substr(0, path.rfind('/'));
  if (folders_.contains(parent)) return true;
  const std::string folder(parent);
  if (!make_parents(folder)) return false;
  if (::mkdir(folder.c_str(), mode_) != 0) {
    if (errno != EEXIST) throw_errno("create", folder);
    return false;
  }
  folders_.insert(folder);
  return true;
}

/// Ends the file that is full, and goes on to the next that needs any bytes.
void Installer::open_next_files() {
  while (left_ == 0) {
    if (file_) set_time(file_, entry_.files[next_file_ - 1].modified);
    file_.close();
    if (next_file_ == entry_.files.size()) return;
    const EntryFile& file = entry_.files[next_file_++];
    const std::string path = file.under(place_);
    const unsigned mode = file.executable ? mode_ : mode_ & 0666;
    const bool has_parent = make_parents(path);
    if (has_parent) file_ = Descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
    if (!file_) {
      if (has_parent && errno != EEXIST) throw_errno("create", path);
      // One job made a file where another made a folder. The first to arrive keeps the name.
      if (next_file_ > 1) fs::remove_all(place_);
      place_.clear();
      return;
    }
    left_ = file.size;
  }
}

void Installer::write(std::string_view bytes) {
  if (!place_.empty()) check_.add(bytes);
  while (!bytes.empty() && file_) {
    const ssize_t count = ::write(file_.get(), bytes.data(), std::min<uint64_t>(bytes.size(), left_));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_errno("write", entry_.files[next_file_ - 1].under(place_));
    bytes.remove_prefix(static_cast<size_t>(count));
    left_ -= static_cast<uint64_t>(count);
    open_next_files();
  }
}

void Installer::end(bool whole) {
  file_.close();
  if (place_.empty()) return;
  if (!whole) {
    fs::remove_all(place_);
    return;
  }
  if (!check_.passed()) throw DamagedData(entry_.name + " was damaged on its way to this node");
  if (entry_.is_folder()) relocate_triton_groups(entry_, place_, place_of(entry_, cache_.tool_of(entry_.name)->folder));
  ready_.push_back(std::move(entry_));
}

std::vector<Entry> Installer::commit(const Survey& survey) {
  std::vector<Entry> placed;
  if (ready_.empty()) return placed;
  Placement placement(cache_, Placement::Source::only_entries);
  for (Entry& entry : ready_) {
    const auto found = survey.find(entry.name);
    const Entry* replaceable = found == survey.end() ? nullptr : &found->second.entry;
    if (placement.place(entry, drafts_.of(*cache_.tool_of(entry.name)), replaceable))
      placed.push_back(std::move(entry));
  }
  placement.finish();
  ready_.clear();
  return placed;
}

}  // namespace preheat
