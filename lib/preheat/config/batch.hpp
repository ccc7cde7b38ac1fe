#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>

namespace preheat {

class Setting;

/// The `batch` section.
struct BatchConfig {
  int64_t micro_batch = 2;
};

BatchConfig read_batch(const Setting& section);
void to_json(nlohmann::json& out, const BatchConfig& section);
void from_json(const nlohmann::json& in, BatchConfig& section);

}  // namespace preheat
