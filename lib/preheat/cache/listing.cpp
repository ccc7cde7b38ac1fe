#include "preheat/cache/listing.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <memory>

namespace preheat {
namespace {

struct Child {
  std::string name;
  struct stat status;
};

/// The plain files and folders in a folder, by name.
std::vector<Child> children_of(const std::string& folder) {
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(::opendir(folder.c_str()), ::closedir);
  if (!stream && (errno == ENOENT || errno == ENOTDIR)) return {};
  if (!stream) throw_errno("list", folder);
  std::vector<Child> children;
  while (const dirent* item = ::readdir(stream.get())) {
    Child child{.name = item->d_name};
    if (child.name == "." || child.name == ".." || is_transient(child.name)) continue;
    if (::fstatat(::dirfd(stream.get()), item->d_name, &child.status, AT_SYMLINK_NOFOLLOW) != 0) continue;
    if (S_ISREG(child.status.st_mode) || S_ISDIR(child.status.st_mode)) children.push_back(std::move(child));
  }
  std::ranges::sort(children, {}, &Child::name);
  return children;
}

std::string joined(const std::string& folder, const std::string& name) {
  return folder.empty() ? name : folder + '/' + name;
}

void add_files(Entry& entry, const std::string& place, const std::string& path, const struct stat& status) {
  if (S_ISDIR(status.st_mode)) {
    for (const Child& child : children_of(place)) {
      add_files(entry, joined(place, child.name), joined(path, child.name), child.status);
    }
  } else if (S_ISREG(status.st_mode)) {
    entry.files.push_back({.path = path,
                           .size = static_cast<uint64_t>(status.st_size),
                           .modified = status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec,
                           .executable = (status.st_mode & S_IXUSR) != 0});
  }
}

std::optional<Entry> describe(std::string name, const std::string& place, const struct stat& status) {
  Entry entry{.name = std::move(name)};
  add_files(entry, place, "", status);
  if (entry.files.empty()) return std::nullopt;
  std::ranges::sort(entry.files, {}, &EntryFile::path);
  return entry;
}

void add_entries(std::vector<Entry>& entries, const ToolCache& tool, const std::string& folder,
                 const std::string& path) {
  for (const Child& child : children_of(folder)) {
    const std::string child_path = joined(path, child.name);
    const std::string place = joined(folder, child.name);
    const ToolCache::Role role = tool.role(child_path, S_ISDIR(child.status.st_mode));
    if (role == ToolCache::Role::container) {
      add_entries(entries, tool, place, child_path);
    } else if (role == ToolCache::Role::entry) {
      if (auto entry = describe(joined(tool.name, child_path), place, child.status))
        entries.push_back(*std::move(entry));
    }
  }
}

}  // namespace

std::vector<Entry> list_entries(const ToolCache& tool, const fs::path& folder) {
  std::vector<Entry> entries;
  add_entries(entries, tool, folder.native(), "");
  return entries;
}

std::optional<Entry> list_entry(const std::string& name, const std::string& place) {
  struct stat status{};
  return ::lstat(place.c_str(), &status) == 0 ? describe(name, place, status) : std::nullopt;
}

std::string place_of(const Entry& entry, const fs::path& folder) {
  return (folder.native() + '/').append(entry.path());
}

}  // namespace preheat
