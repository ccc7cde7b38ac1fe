#pragma once

#include <string>
#include <vector>

#include "preheat/report/rank_record.hpp"

namespace preheat {

/// What the ranks are doing, with equal ones folded: "compile: replay: 2 graphs (ranks 0-1), done (ranks 2-3)".
std::string describe_progress(const std::vector<RankRecord>& records);

/// Shows a run's progress on standard output: one line that is rewritten on a terminal, a few plain lines in a log.
class Progress {
 public:
  explicit Progress(bool terminal) : terminal_(terminal) {}

  /// Cheap to call often: it looks at the records only when something is due.
  void update(const std::vector<RankRecord>& records);
  /// Takes the live line away, and prints `text` in its place.
  void finish(const std::string& text) const;

 private:
  bool terminal_;
  double started_ = wall_time();
  double shown_at_ = 0;
  std::string step_;
};

}  // namespace preheat
