#include "preheat/config/health.hpp"

#include "preheat/config/encoding.hpp"

namespace preheat {

HealthConfig read_health(const Setting& section) {
  section.allow_keys({"min_free_disk"});
  HealthConfig config;
  if (const Setting* value = section.find("min_free_disk")) config.min_free_disk = value->integer(1);
  return config;
}

PREHEAT_ENCODE(HealthConfig, min_free_disk)

}  // namespace preheat
