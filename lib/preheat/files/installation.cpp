#include "preheat/files/installation.hpp"

#include <dlfcn.h>

#include <stdexcept>

namespace preheat {

std::string_view version() { return PREHEAT_VERSION; }

std::filesystem::path installed_path(std::string_view relative) {
  static const std::filesystem::path root = [] {
    static const char anchor = 0;
    Dl_info library{};
    if (::dladdr(&anchor, &library) == 0) throw std::runtime_error("cannot find where libpreheat is installed");
    return std::filesystem::canonical(library.dli_fname).parent_path().parent_path();
  }();
  return root / relative;
}

}  // namespace preheat
