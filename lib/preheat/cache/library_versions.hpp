#pragma once

#include <string>

namespace preheat {

/// The versions of the libraries that compress and hash the store, a line each.
std::string store_library_versions();

}  // namespace preheat
