#pragma once

#include <stdexcept>

#include "preheat/files/files.hpp"

namespace preheat {

/// Somebody else could put code into a cache's folder.
class UntrustedFolder : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Throws UntrustedFolder unless the folder is this user's or root's, and only its owner can write to it. A folder
/// that does not exist passes.
void require_trusted(const fs::path& folder);

/// Makes the folder, and those above it that are missing, with exactly this mode.
void make_folders(const fs::path& folder, unsigned mode = 0700);

/// The mode for the folders in a cache: that of its top one, so that a cache is as private or as shared as its owner
/// made it. Files get the same, less the right to execute.
unsigned inherited_mode(const fs::path& top);

}  // namespace preheat
