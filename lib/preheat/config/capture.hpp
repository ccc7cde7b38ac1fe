#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <optional>
#include <vector>

#include "preheat/config/graph_key.hpp"

namespace preheat {

class Setting;

/// Consecutive steps that share a key.
struct KeySegment {
  int64_t steps = 1;
  GraphKey key;
};

/// The `capture` section.
struct CaptureConfig {
  std::vector<KeySegment> segments;              ///< The whole run, in order. Every key has the same fields.
  std::vector<int64_t> base_steps;               ///< Warmed whatever their keys.
  std::optional<int64_t> fp8_exact_scale_calls;  ///< Refreshes before delayed scaling begins. Empty: no FP8.
  int64_t budget = 40;                           ///< The most warmup steps that a plan may have.
};

CaptureConfig read_capture(const Setting& section);
void to_json(nlohmann::json& out, const KeySegment& segment);
void from_json(const nlohmann::json& in, KeySegment& segment);
void to_json(nlohmann::json& out, const CaptureConfig& section);
void from_json(const nlohmann::json& in, CaptureConfig& section);

}  // namespace preheat
