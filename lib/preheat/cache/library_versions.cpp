#include "preheat/cache/library_versions.hpp"

#include <fmt/format.h>
#include <xxhash.h>
#include <zstd.h>

namespace preheat {

std::string store_library_versions() {
  const unsigned xxhash = XXH_versionNumber();
  return fmt::format("zstd {}\nxxHash {}.{}.{}", ZSTD_versionString(), xxhash / 10000, xxhash / 100 % 100,
                     xxhash % 100);
}

}  // namespace preheat
