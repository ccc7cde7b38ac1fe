#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <optional>

namespace preheat {

class Setting;

/// The `batch` section.
struct BatchConfig {
  int64_t micro_batch = 2;
  int64_t seq_len = 128;
  std::optional<int64_t> total_tokens;  ///< In one optimizer step, over all replicas. Empty: one microstep.
  int64_t warmup_steps = 0;             ///< The length of the accumulation ramp.
  std::optional<int64_t> steps;         ///< The length of the run, for its token count.
  std::optional<int64_t> token_target;
  bool static_graph = false;  ///< One graph holds the whole step, so there can be no ramp.
  bool dynamic = false;       ///< The batch dimension is compiled as a variable.
};

BatchConfig read_batch(const Setting& section);
void to_json(nlohmann::json& out, const BatchConfig& section);
void from_json(const nlohmann::json& in, BatchConfig& section);

}  // namespace preheat
