#include "preheat/cache/placement.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>

#include "preheat/cache/listing.hpp"
#include "preheat/cache/trust.hpp"

namespace preheat {
namespace {

bool lacks_rename_flags() { return errno == EINVAL || errno == ENOSYS; }

/// Returns false if something is in the way.
bool move_to_free_name(const std::string& from, const std::string& to, bool is_folder) {
  // A plain rename puts a folder only where there is nothing, or an empty folder.
  int result = is_folder ? std::rename(from.c_str(), to.c_str())
                         : ::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE);
  if (result != 0 && !is_folder && lacks_rename_flags()) result = ::link(from.c_str(), to.c_str());
  if (result != 0 && errno != EEXIST && errno != ENOTEMPTY && errno != ENOTDIR) throw_errno("install", to);
  return result == 0;
}

/// A folder that is replaced ends up among the drafts, and goes with them.
bool move_over(const std::string& from, const std::string& to, bool both_are_files, bool is_folder) {
  if (both_are_files) {
    if (std::rename(from.c_str(), to.c_str()) != 0) throw_errno("replace", to);
    return true;
  }
  if (::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_EXCHANGE) == 0) return true;
  if (!lacks_rename_flags() || std::rename(to.c_str(), (from + ".tmp").c_str()) != 0) throw_errno("replace", to);
  return move_to_free_name(from, to, is_folder);
}

bool is_real_folder(const std::string& path) {
  struct stat status{};
  return ::lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

}  // namespace

Placement::Placement(const LocalCache& cache, Source source)
    : cache_(cache), source_(source), mode_(inherited_mode(cache.root())), ledger_(cache) {}

Placement::Way Placement::open_way(const Entry& entry, const ToolCache& tool, const fs::path& draft) {
  const std::string_view path = entry.path();
  for (size_t end = path.find('/'); end != std::string_view::npos; end = path.find('/', end + 1)) {
    const std::string folder = (tool.folder.native() + '/').append(path.substr(0, end));
    if (present_.contains(folder)) continue;
    if (carried_.contains(folder)) return Way::carried;
    if (!is_real_folder(folder)) {
      if (source_ == Source::mixed) {
        if (::mkdir(folder.c_str(), mode_) != 0 && errno != EEXIST) throw_errno("create", folder);
      } else if (move_to_free_name(draft / path.substr(0, end), folder, true)) {
        carried_.insert(folder);
        return Way::carried;
      }
      if (!is_real_folder(folder)) return Way::blocked;
    }
    present_.insert(folder);
  }
  return Way::open;
}

bool Placement::place(const Entry& entry, const fs::path& draft, const Entry* replaceable) {
  const ToolCache& tool = *cache_.tool_of(entry.name);
  const Way way = open_way(entry, tool, draft);
  bool placed = way == Way::carried;
  if (way == Way::open) {
    const std::string from = place_of(entry, draft);
    const std::string to = place_of(entry, tool.folder);
    placed = move_to_free_name(from, to, entry.is_folder());
    if (!placed) {
      // A folder with nothing but locks in it is no entry, and would otherwise keep this one out for good.
      const std::optional<Entry> there = list_entry(entry.name, to);
      const bool may_go =
          there ? replaceable != nullptr && there->looks_like(*replaceable) : entry.is_folder() && is_real_folder(to);
      placed = may_go && move_over(from, to, there && !there->is_folder() && !entry.is_folder(), entry.is_folder());
    }
  }
  if (placed) ledger_.vouch_for(entry);
  return placed;
}

}  // namespace preheat
