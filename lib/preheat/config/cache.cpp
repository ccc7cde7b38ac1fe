#include "preheat/config/cache.hpp"

#include "preheat/config/encoding.hpp"

namespace preheat {

CacheConfig read_cache(const Setting& section) {
  section.allow_keys({"local"});
  const Setting* local = section.find("local");
  return {.local = (local != nullptr ? *local : argument_setting("cache.local", "/tmp/preheat-$UID")).file_path()};
}

PREHEAT_ENCODE(CacheConfig, local)

}  // namespace preheat
