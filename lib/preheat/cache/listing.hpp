#pragma once

#include <optional>
#include <string>
#include <vector>

#include "preheat/cache/entry.hpp"
#include "preheat/cache/tool_cache.hpp"

namespace preheat {

/// The entries in a folder that is laid out as this tool's cache, without their digests. Only plain files count: no
/// link is followed or listed. Other processes may be changing the folder.
std::vector<Entry> list_entries(const ToolCache& tool, const fs::path& folder);

/// The entry at `place`, without its digests; nothing if there is none.
std::optional<Entry> list_entry(const std::string& name, const std::string& place);

/// Where the entry is, or would be, in a folder that is laid out as its tool's cache.
std::string place_of(const Entry& entry, const fs::path& folder);

}  // namespace preheat
