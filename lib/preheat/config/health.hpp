#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>

namespace preheat {

class Setting;

/// The `health` section.
struct HealthConfig {
  int64_t min_free_disk = 0;
};

HealthConfig read_health(const Setting& section);
void to_json(nlohmann::json& out, const HealthConfig& section);
void from_json(const nlohmann::json& in, HealthConfig& section);

}  // namespace preheat
