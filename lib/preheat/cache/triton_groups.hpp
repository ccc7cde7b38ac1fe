#pragma once

// Triton ends a kernel's folder with a group file, __grp__NAME.json, which lists the others. Many releases list them
// by absolute path.

#include <string>

#include "preheat/cache/entry.hpp"

namespace preheat {

/// Whether this is a kernel's folder that Triton has begun and not ended.
bool lacks_triton_group(const Entry& entry);

/// Makes the group files of the entry at `place` right for `destination`, and updates their sizes and digests.
void relocate_triton_groups(Entry& entry, const std::string& place, const std::string& destination);

}  // namespace preheat
