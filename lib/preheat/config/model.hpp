#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>

namespace preheat {

class Setting;

/// The `model` section.
struct ModelConfig {
  int64_t layers = 2;
};

ModelConfig read_model(const Setting& section);
void to_json(nlohmann::json& out, const ModelConfig& section);
void from_json(const nlohmann::json& in, ModelConfig& section);

}  // namespace preheat
