#include "preheat/cache/staged_cache.hpp"

#include <unistd.h>

#include <set>

#include "preheat/cache/drafts.hpp"
#include "preheat/cache/entry_reader.hpp"
#include "preheat/cache/listing.hpp"
#include "preheat/cache/placement.hpp"
#include "preheat/cache/survey.hpp"
#include "preheat/cache/triton_groups.hpp"
#include "preheat/cache/trust.hpp"

namespace preheat {
namespace {

/// Returns false if the file has gone.
bool mirror_file(const fs::path& real, const fs::path& staged, bool may_link) {
  if (may_link && ::link(real.c_str(), staged.c_str()) == 0) return true;
  std::error_code error;
  const fs::file_time_type modified = fs::last_write_time(real, error);
  if (!error) fs::copy_file(real, staged, error);
  if (!error) fs::last_write_time(staged, modified, error);
  if (error && error != std::errc::no_such_file_or_directory) {
    throw std::system_error(error, "cannot copy " + real.string() + " to " + staged.string());
  }
  return !error;
}

void mirror(const LocalEntry& local, const fs::path& folder, std::set<fs::path>& made) {
  const std::string real = local.place();
  const std::string staged = place_of(local.entry, folder);
  for (const EntryFile& file : local.entry.files) {
    const fs::path copy = file.under(staged);
    if (made.insert(copy.parent_path()).second) make_folders(copy.parent_path());
    if (!mirror_file(file.under(real), copy, !local.rewritable())) {
      fs::remove_all(staged);
      return;
    }
  }
}

void remove_transients(const fs::path& folder) {
  std::vector<fs::path> found;
  for (fs::recursive_directory_iterator item(folder); item != fs::recursive_directory_iterator(); ++item) {
    if (is_transient(item->path().filename().native())) found.push_back(item->path());
  }
  for (const fs::path& path : found) fs::remove_all(path);
}

/// Whether a new build may take the place of the one that the cache held when the view was made.
bool supersedes(const Entry& entry, const LocalEntry& earlier) {
  if (!earlier.usable()) return true;
  if (entry.digest() == earlier.entry.digest()) return false;
  return earlier.rewritable() || entry.files.size() > earlier.entry.files.size();
}

}  // namespace

struct StagedCache::View {
  explicit View(LocalCache real) : cache(std::move(real)), before(survey_cache(cache, Scrutiny::changes)) {}

  LocalCache cache;
  Survey before;
  Drafts drafts;
};

StagedCache::StagedCache(const LocalCache& cache) : view_(std::make_unique<View>(cache)) {
  for (const ToolCache& tool : view_->cache.tools()) view_->drafts.of(tool);
  std::set<fs::path> made;
  for (const auto& [name, local] : view_->before) {
    if (local.usable()) mirror(local, view_->drafts.of(*local.tool), made);
  }
}

StagedCache::StagedCache(StagedCache&&) noexcept = default;
StagedCache::~StagedCache() = default;

std::vector<StagedFolder> StagedCache::folders() const {
  std::vector<StagedFolder> folders;
  for (const ToolCache& tool : view_->cache.tools()) {
    for (const std::string& variable : tool.variables)
      folders.push_back({variable, tool.folder, view_->drafts.of(tool)});
  }
  return folders;
}

int64_t StagedCache::install() {
  EntryReader reader;
  Placement placement(view_->cache, Placement::Source::mixed);
  int64_t installed = 0;
  for (const ToolCache& tool : view_->cache.tools()) {
    const fs::path& folder = view_->drafts.of(tool);
    for (Entry& entry : list_entries(tool, folder)) {
      const auto found = view_->before.find(entry.name);
      const LocalEntry* earlier = found == view_->before.end() ? nullptr : &found->second;
      if (earlier != nullptr && earlier->usable() && entry.looks_like(earlier->entry)) continue;
      const std::string place = place_of(entry, folder);
      if (reader.inspect(entry, place) != Condition::whole) continue;
      if (entry.is_folder()) remove_transients(place);
      relocate_triton_groups(entry, place, place_of(entry, tool.folder));
      const bool replaces = earlier != nullptr && supersedes(entry, *earlier);
      if (placement.place(entry, folder, replaces ? &earlier->entry : nullptr)) ++installed;
    }
  }
  placement.finish();
  return installed;
}

}  // namespace preheat
