#pragma once

#include <filesystem>
#include <string_view>

namespace preheat {

/// Preheat's version, such as "0.1.0".
std::string_view version();

/// A path in the build or installed tree that holds this library, such as "share/preheat/agent".
std::filesystem::path installed_path(std::string_view relative);

}  // namespace preheat
