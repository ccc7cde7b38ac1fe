#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "preheat/config/capture.hpp"
#include "preheat/config/error.hpp"

namespace preheat {

/// A step of the run that the warmup rehearses. Its place in the plan is its position.
struct WarmupStep {
  int64_t step = 0;
  size_t key = 0;      ///< An index into CapturePlan::keys.
  int visit = 0;       ///< Of that key, from 1. The first captures and the second self-checks.
  std::string reason;  ///< Why the step is in the plan.
};

/// Every graph that a run will need, and when the warmup captures it.
struct CapturePlan {
  std::vector<GraphKey> keys;     ///< In the order in which the run first shows them.
  std::vector<WarmupStep> steps;  ///< Ascending, because tables that are rebuilt at a window change never go back.
  /// Positions. Each of these captures is at the top of its step, right after deferred gathers are flushed.
  size_t optimizer_capture_at = 1;
  std::optional<size_t> fp8_capture_at;
};

/// The schedule has no plan. The message names the keys or steps at fault, and what to change.
class CaptureRefusal : public UsageError {
 public:
  enum class Rule { base_step, budget, thin_key, fp8_parity };

  CaptureRefusal(Rule rule, const std::string& message, std::string key)
      : UsageError(message, std::move(key)), rule_(rule) {}

  Rule rule() const { return rule_; }

 private:
  Rule rule_;
};

/// Its time depends on the number of segments, not of steps. Throws CaptureRefusal.
CapturePlan plan_capture(const CaptureConfig& config);

/// The `capture` member of `preheat plan --json`.
nlohmann::json plan_json(const CapturePlan& plan);
/// The same for a reader, a line each.
std::vector<std::string> plan_lines(const CapturePlan& plan);

}  // namespace preheat
