#include "preheat/cache/local_cache.hpp"

#include <algorithm>
#include <set>

#include "preheat/cache/drafts.hpp"
#include "preheat/cache/trust.hpp"

namespace preheat {

LocalCache::LocalCache(const CacheConfig& config)
    : root_(config.local), tools_(tool_caches(config)), allow_other_writers_(config.allow_other_writers) {}

void LocalCache::prepare() const {
  // Judged after it is made, or somebody could make it in between.
  make_folders(root_);
  if (!allow_other_writers_) require_trusted(root_);
  const unsigned mode = inherited_mode(root_);
  std::set<fs::path> drafts;
  for (const ToolCache& tool : tools_) {
    const bool inside = is_within(tool.folder, root_);
    make_folders(tool.folder, inside ? mode : 0700);
    const bool out_of_reach = inside && (mode & 011) == 0;
    if (!allow_other_writers_ && !out_of_reach) require_trusted(tool.folder);
    drafts.insert(tool.drafts);
  }
  for (const fs::path& parent : drafts) sweep_drafts(parent);
}

Environment LocalCache::variables() const {
  Environment variables;
  for (const ToolCache& tool : tools_) {
    for (const std::string& variable : tool.variables) variables[variable] = tool.folder.string();
  }
  return variables;
}

const ToolCache* LocalCache::tool_of(std::string_view entry_name) const {
  const auto found = std::ranges::find(tools_, entry_name.substr(0, entry_name.find('/')), &ToolCache::name);
  return found == tools_.end() ? nullptr : &*found;
}

}  // namespace preheat
