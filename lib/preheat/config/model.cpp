#include "preheat/config/model.hpp"

#include "preheat/config/encoding.hpp"

namespace preheat {

ModelConfig read_model(const Setting& section) {
  section.allow_keys({"layers"});
  ModelConfig config;
  if (const Setting* value = section.find("layers")) config.layers = value->integer(1);
  return config;
}

PREHEAT_ENCODE(ModelConfig, layers)

}  // namespace preheat
