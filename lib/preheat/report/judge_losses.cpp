#include "preheat/report/judge_losses.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <set>

#include "preheat/report/folding.hpp"

namespace preheat {
namespace {

/// Deaths this close to the first one had the same cause. Later ones are the launcher's clean-up.
constexpr double kSameMoment = 0.1;
constexpr double kNever = std::numeric_limits<double>::infinity();

bool said_nothing(const RankRecord& record) { return record.run.empty(); }
bool never_ended(const RankRecord& record) { return !record.run.empty() && record.ending == Ending::none; }

/// Tries the explanations from the best evidence to the weakest, and stops at the first that names a rank.
class Inquest {
 public:
  explicit Inquest(const std::vector<RankRecord>& records)
      : records_(records), lead_(records.front()), unseen_(lead_.unseen.begin(), lead_.unseen.end()) {}

  Losses hold(bool explained) {
    died();
    if (none()) silent_to_lead();
    if (none()) lead_silent();
    if (none() && !explained) never_started();
    if (none() && !explained) vanished();
    if (none() && !explained) note_how_it_ended();
    if (!explained) note_the_unknown();
    return std::move(losses_);
  }

 private:
  bool none() const { return losses_.reasons.empty(); }

  template <class Test>
  std::vector<int> ranks_where(Test test) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < std::ssize(records_); ++rank) {
      if (test(records_[rank])) ranks.push_back(rank);
    }
    return ranks;
  }

  void blame(const std::vector<int>& ranks, const std::string& reason) {
    for (const int rank : ranks) losses_.reasons.emplace(rank, reason);
  }

  /// Whether the rank's journal went on after `listener` last heard it: it lives, and the way between them is cut.
  static bool outlived_contact(const RankRecord& record, const RankRecord& listener) {
    return record.beats > listener.silent.at(record.rank) + 1;
  }

  std::vector<int> ranks_that(Ending ending) const {
    return ranks_where([&](const RankRecord& record) { return record.ending == ending; });
  }

  double first_time(Ending ending) const {
    double first = kNever;
    for (const int rank : ranks_that(ending)) first = std::min(first, records_[rank].ended);
    return first;
  }

  std::set<std::string> hosts_of(const std::vector<int>& ranks) const {
    std::set<std::string> hosts;
    for (const int rank : ranks) hosts.insert(host_of(records_, rank));
    return hosts;
  }

  std::string why_silent(int rank) const {
    if (records_[rank].frozen_for > 0) {
      return fmt::format("the process did not run for {:.0f} s: it was stopped, or its node stalled",
                         records_[rank].frozen_for);
    }
    return "its heartbeat stopped: the process is stopped or dead, or its node is down or cut off";
  }

  void died() {
    const double first = first_time(Ending::died);
    if (first == kNever || first > std::min(first_time(Ending::stopped), first_time(Ending::signalled)) + kSameMoment) {
      return;
    }
    const std::vector<int> earliest = ranks_where(
        [&](const RankRecord& record) { return record.ending == Ending::died && record.ended <= first + kSameMoment; });
    // Only a launcher kills on several nodes at once.
    swept_ = hosts_of(earliest).size() > 1 || (earliest.size() == records_.size() && records_.size() > 1);
    if (swept_) return;
    blame(earliest, "the process was killed or crashed; look for an out-of-memory kill in the node's kernel log");
  }

  void silent_to_lead() {
    std::vector<int> cut_off;
    for (const auto& [rank, last_beat] : lead_.silent) {
      if (rank < 0 || rank >= std::ssize(records_)) continue;
      const bool alive = records_[rank].frozen_for == 0 && outlived_contact(records_[rank], lead_);
      if (alive || unseen_.contains(rank)) cut_off.push_back(rank);
      blame({rank}, alive ? "the process runs, but rank 0 cannot hear it: its node's link is down" : why_silent(rank));
    }
    const auto heard_elsewhere = [&](const RankRecord& record) {
      return !record.run.empty() && record.host != lead_.host && !lead_.silent.contains(record.rank);
    };
    if (cut_off.empty() || !ranks_where(heard_elsewhere).empty()) return;
    if (hosts_of(cut_off).size() == 1) {
      losses_.notes.push_back(
          fmt::format("with no third node to ask, a link that is down could as well be that of {}", lead_.host));
      return;
    }
    losses_.reasons.clear();
    blame(ranks_where([&](const RankRecord& record) { return record.host == lead_.host; }),
          "this node lost contact with every other node: its link is down");
  }

  void lead_silent() {
    const std::vector<int> listeners = ranks_where([](const RankRecord& record) { return record.silent.contains(0); });
    if (listeners.empty()) return;
    const bool lead_lives = lead_.frozen_for == 0 && std::ranges::all_of(listeners, [&](int rank) {
                              return outlived_contact(lead_, records_[rank]);
                            });
    if (lead_lives && hosts_of(listeners).size() == 1) {
      return blame(listeners, "the process runs, but cannot hear rank 0: its node's link is down");
    }
    blame({0}, lead_lives ? "the process runs, but the others cannot hear it: its node's link is down" : why_silent(0));
    blame(long_quiet(), "its heartbeat stopped along with rank 0's");
  }

  /// The ranks that had not written for the heartbeat limit when the last of the others wrote, and never signed off.
  std::vector<int> long_quiet() const {
    double newest = 0;
    for (const RankRecord& record : records_) newest = std::max(newest, record.last_seen);
    return ranks_where([&](const RankRecord& record) {
      return never_ended(record) && record.last_seen < newest - record.heartbeat_limit;
    });
  }

  bool connected() const { return std::ranges::any_of(records_, &RankRecord::joined); }

  /// Whether some rank waited in MPI_Init for the whole of its time limit.
  bool waited_in_vain() const { return !connected() && !ranks_that(Ending::stopped).empty(); }

  /// MPI_Init returns on no rank until all have called it.
  void never_started() {
    const std::vector<int> missing = ranks_where(said_nothing);
    if (missing.empty() || connected()) return;
    const bool folder_is_shared = hosts_of(ranks_where(std::not_fn(said_nothing))).size() > 1;
    const bool over = !ranks_that(Ending::signalled).empty() || swept_;
    if (waited_in_vain() ? missing.size() == 1 || folder_is_shared : missing.size() == 1 && over) {
      blame(missing, "it never reached MPI_Init, and left no journal");
    }
  }

  void vanished() {
    for (const int rank : long_quiet()) blame({rank}, why_silent(rank));
    if (!none() || waited_in_vain()) return;
    const double first_end =
        std::min({first_time(Ending::died), first_time(Ending::stopped), first_time(Ending::signalled)});
    const std::vector<int> gone = ranks_where(
        [&](const RankRecord& record) { return never_ended(record) && record.last_seen < first_end + kSameMoment; });
    // A node that goes down takes its ranks' witnesses with it. The same on many nodes is only a quick launcher.
    if (first_end != kNever && hosts_of(gone).size() == 1) {
      blame(gone, "it vanished while the other ranks signed off: its node went down, or all on it was killed");
    }
  }

  void note_how_it_ended() {
    std::vector<std::string>& notes = losses_.notes;
    if (const std::vector<int> ranks = ranks_that(Ending::signalled); !ranks.empty()) {
      notes.push_back(fmt::format("the run was ended from outside, by {} to {}", records_[ranks.front()].signal,
                                  fold_ranks(ranks)));
    } else if (swept_) {
      notes.emplace_back("the ranks were killed at the same moment, as a launcher or a scheduler does");
    } else if (const std::vector<int> unended = ranks_where(never_ended); !unended.empty() && !waited_in_vain()) {
      notes.push_back(
          fmt::format("{} did not sign off: the run is still going, or was killed all at once", fold_ranks(unended)));
    }
  }

  void note_the_unknown() {
    std::vector<int> unknown = ranks_where(said_nothing);
    std::erase_if(unknown, [&](int rank) { return losses_.reasons.contains(rank); });
    if (unknown.empty()) return;
    losses_.notes.push_back(fmt::format("nothing is known of {}, for lack of journals: {}", fold_ranks(unknown),
                                        connected()
                                            ? "use a run folder that all nodes share"
                                            : "either they never started, or their nodes do not share the run folder"));
  }

  const std::vector<RankRecord>& records_;
  const RankRecord& lead_;
  std::set<int> unseen_;
  bool swept_ = false;  ///< Something killed the ranks together.
  Losses losses_;
};

}  // namespace

std::string host_of(const std::vector<RankRecord>& records, int rank) {
  const std::vector<std::string>& roster = records.front().roster;
  return records[rank].host.empty() && rank < std::ssize(roster) ? roster[rank] : records[rank].host;
}

Losses find_losses(const std::vector<RankRecord>& records, bool explained) { return Inquest(records).hold(explained); }

}  // namespace preheat
