#pragma once

#include <optional>
#include <string>

#include "preheat/capture/blame.hpp"
#include "preheat/capture/graph_table.hpp"
#include "preheat/capture/rank_parts.hpp"
#include "preheat/capture/traffic_log.hpp"

namespace preheat {

inline constexpr const char* kKeyCheck = "graph key";
inline constexpr const char* kCollectivesCheck = "graph collectives";
inline constexpr const char* kCaptureCheck = "graph capture";
inline constexpr const char* kReplayCheck = "graph replay";

/// A trainer in its warmup: what all parts of the protocol work with.
struct Warmup {
  /// Collective. Throws WarmupFailure on all ranks, and fails the check in the journal, if any rank has a symptom.
  void vote(const std::string& check, const std::optional<Symptom>& symptom) const;
  /// Collective. Votes on whether these calls and those of the other ranks would all complete.
  void vote_on_calls(const Traffic& traffic) const;

  /// Flushes the trainer's deferred gathers, and waits for the device.
  void flush() const;
  /// One step, with each of its graphs handed to `runner`, and a flush. So the warmup never saves or restores a state
  /// of which a part is still on its way.
  void run_step(const Step& step, const GraphTable::Runner& runner) const;

  StateSnapshot save() const { return {training.state(), rank.device}; }
  void restore(const StateSnapshot& snapshot) const { snapshot.restore(training.state()); }
  /// Waits for the device first.
  StateDigest state() const;

  const RankParts& rank;
  GraphTable& table;
  const Training& training;
};

}  // namespace preheat
