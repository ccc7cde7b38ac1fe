#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "preheat/cluster/launch.hpp"
#include "preheat/config/timeouts.hpp"
#include "preheat/report/progress.hpp"
#include "preheat/report/report.hpp"
#include "preheat/report/run_folder.hpp"

namespace preheat {

/// Rank 0's view of a run: it hears every rank's events, shows the progress, and gives the verdict when all that can
/// be heard has been.
class Conclusion {
 public:
  Conclusion(const Launch& launch, RunFolder folder);

  /// Starts, or starts again, the clock by which a rank counts as silent. Only for ranks that MPI has connected.
  void expect_all();
  void hear(int rank, std::string_view events);
  /// The ranks that have just passed the heartbeat limit, or failed to answer a stop, and the last beat of each.
  std::map<int, int64_t> newly_silent(const Timeouts& timeouts, Deadline::Clock::time_point now);

  /// Whether some rank is silent or has left early, so that the others must be stopped.
  bool troubled() const { return troubled_; }
  void begin_stop(const Timeouts& timeouts);
  bool stopping() const { return answers_due_.has_value(); }

  /// Writes and prints the verdict, once it is time, and returns the exit code.
  std::optional<int> conclude_if_ready();

  /// How long ranks get to answer a stop.
  static Seconds patience(const Timeouts& timeouts);
  /// For another rank, when there will be no verdict from rank 0.
  static void announce_lost_lead(const RunFolder& folder);

 private:
  bool ready();
  void read_journals_of_the_unended();

  std::string run_;
  RunFolder folder_;
  Progress progress_;
  std::vector<RankRecord> records_;
  std::vector<Deadline::Clock::time_point> heard_;  ///< Empty until MPI connects the ranks.
  std::set<int> awaited_;                           ///< The ranks that have neither ended nor fallen silent.
  bool troubled_ = false;
  bool signalled_ = false;
  std::optional<Deadline> answers_due_;
  Deadline next_look_ = Deadline::after({});
};

}  // namespace preheat
