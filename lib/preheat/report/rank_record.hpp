#pragma once

#include <nlohmann/json_fwd.hpp>

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "preheat/config/parallel.hpp"
#include "preheat/report/check.hpp"

namespace preheat {

/// How a rank's part in a run ended. The first ending in a journal is the one that counts.
enum class Ending {
  none,       ///< It is still running, or it vanished.
  finished,   ///< It went through every phase that the votes allowed.
  stopped,    ///< It left early, because of a failure somewhere.
  signalled,  ///< It was told to end, by TERM or INT.
  died,       ///< Its witness saw the process end without a word.
};

struct PhaseRecord {
  Phase phase = Phase::setup;
  bool finished = false;
  double started = 0;
  double seconds = 0;
};

/// All that is known of one rank: the sum of its journal's events. Times are seconds since the epoch.
struct RankRecord {
  std::string run;  ///< The same on all ranks of one launch. Empty if the rank has said nothing.
  int rank = 0;
  int world = 0;
  std::string host;
  double started = 0;
  double last_seen = 0;
  double heartbeat_limit = 0;
  int64_t beats = 0;

  bool joined = false;  ///< MPI_Init returned.
  std::array<int, kAxes.size()> coordinates{};
  std::vector<int> stages;
  std::string device;

  std::vector<PhaseRecord> phases;
  std::string activity;
  std::vector<Check> checks;
  std::map<std::string, int64_t> counts;
  std::map<std::string, std::string> run_states;   ///< JSON text, by field.
  std::map<std::string, std::string> rank_states;  ///< JSON text, by field.

  std::vector<std::string> roster;  ///< On rank 0: the host of every rank.
  std::vector<int> unseen;          ///< On rank 0: the ranks that do not share its run folder.
  std::map<int, int64_t> silent;    ///< The ranks that this one stopped hearing, and the last beat heard from each.
  double frozen_for = 0;            ///< The process did not run for this long, which is beyond the heartbeat limit.

  Ending ending = Ending::none;
  double ended = 0;
  std::string signal;

  Phase phase() const { return phases.empty() ? Phase::setup : phases.back().phase; }

  /// Takes in one event. Throws if it is malformed, and ignores kinds that it does not know.
  void apply(const nlohmann::json& event);
  /// Takes in one event a line. A damaged line, as a kill can leave, is passed over.
  void apply_lines(std::string_view lines);
};

/// Seconds since the epoch.
double wall_time();

}  // namespace preheat
