#include "preheat/config/batch.hpp"

#include "preheat/config/encoding.hpp"

namespace preheat {

BatchConfig read_batch(const Setting& section) {
  section.allow_keys({"micro_batch"});
  BatchConfig config;
  if (const Setting* value = section.find("micro_batch")) config.micro_batch = value->integer(1);
  return config;
}

PREHEAT_ENCODE(BatchConfig, micro_batch)

}  // namespace preheat
