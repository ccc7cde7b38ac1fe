#include "preheat/report/judge_losses.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "preheat/report/folding.hpp"

namespace preheat {
namespace {

/// Deaths this close to the first one had the same cause. Later ones are the launcher's clean-up.
constexpr double kSameMoment = 0.1;

class Inquest {
 public:
  explicit Inquest(const std::vector<RankRecord>& records)
      : records_(records), lead_(records.front()), unseen_(lead_.unseen.begin(), lead_.unseen.end()) {}

  Losses hold(bool explained) {
    frozen();
    if (none()) died();
    if (none()) silent_to_lead();
    if (none()) lead_silent();
    if (none() && !explained) never_started();
    if (none() && !explained) vanished();
    signalled();
    return std::move(losses_);
  }

 private:
  bool none() const { return losses_.reasons.empty() && losses_.notes.empty(); }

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

  void frozen() {
    for (const int rank : ranks_where([](const RankRecord& record) { return record.frozen_for > 0; })) {
      blame({rank}, fmt::format("the process did not run for {:.0f} s: it was stopped, or its node stalled",
                                records_[rank].frozen_for));
    }
  }

  void died() {
    const std::vector<int> dead = ranks_where([](const RankRecord& record) { return record.ending == Ending::died; });
    if (dead.empty()) return;
    double first = records_[dead.front()].ended;
    for (const int rank : dead) first = std::min(first, records_[rank].ended);
    const std::vector<int> earliest = ranks_where(
        [&](const RankRecord& record) { return record.ending == Ending::died && record.ended <= first + kSameMoment; });
    if (earliest.size() == records_.size() && records_.size() > 1) {
      losses_.notes.emplace_back("every rank was killed at the same moment, as a launcher or a scheduler does");
    } else {
      blame(earliest, "the process was killed or crashed; look for an out-of-memory kill in the node's kernel log");
    }
  }

  void silent_to_lead() {
    std::set<std::string> cut_off_hosts;
    for (const auto& [rank, last_beat] : lead_.silent) {
      if (rank < 0 || rank >= std::ssize(records_)) continue;
      const bool alive = !records_[rank].run.empty() && outlived_contact(records_[rank], lead_);
      if (alive || unseen_.contains(rank)) cut_off_hosts.insert(host_of(records_, rank));
      blame({rank}, alive ? "the process runs, but rank 0 cannot hear it: its node's link is down"
                          : "its heartbeat stopped: the process is stopped or dead, or its node is down or cut off");
    }
    const auto heard_elsewhere = [&](const RankRecord& record) {
      return !record.run.empty() && record.host != lead_.host && !lead_.silent.contains(record.rank);
    };
    if (cut_off_hosts.size() >= 2 && ranks_where(heard_elsewhere).empty()) {
      losses_.reasons.clear();
      blame(ranks_where([&](const RankRecord& record) { return record.host == lead_.host; }),
            "this node lost contact with every other node: its link is down");
    }
  }

  void lead_silent() {
    const std::vector<int> listeners = ranks_where([](const RankRecord& record) { return record.silent.contains(0); });
    for (const int rank : listeners) {
      if (!lead_.run.empty() && outlived_contact(lead_, records_[rank]) && listeners.size() + 1 < records_.size()) {
        blame({rank}, "the process runs, but cannot hear rank 0: its node's link is down");
      } else {
        blame({0}, "its heartbeat stopped: the process is stopped or dead, or its node is down or cut off");
      }
    }
  }

  /// MPI_Init returns on no rank until all have called it.
  void never_started() {
    const std::vector<int> missing = ranks_where([](const RankRecord& record) { return record.run.empty(); });
    if (missing.empty() || !ranks_where([](const RankRecord& record) { return record.joined; }).empty()) return;
    std::set<std::string> hosts;
    for (const RankRecord& record : records_) hosts.insert(record.host);
    hosts.erase("");
    if (missing.size() == 1 || hosts.size() > 1) {
      blame(missing, "it never reached MPI_Init, and left no journal");
    } else {
      losses_.notes.push_back(
          fmt::format("MPI_Init did not finish, and there is no journal of {}: either they never "
                      "started, or their nodes do not share the run folder",
                      fold_ranks(missing)));
    }
  }

  void vanished() {
    const std::vector<int> unknown = ranks_where([](const RankRecord& record) { return record.run.empty(); });
    const std::vector<int> unended =
        ranks_where([](const RankRecord& record) { return !record.run.empty() && record.ending == Ending::none; });
    if (unended.size() + unknown.size() < records_.size()) {
      blame(unended, "it vanished, or did not answer, while the other ranks signed off");
    } else {
      double newest = 0;
      for (const RankRecord& record : records_) newest = std::max(newest, record.last_seen);
      for (const int rank : unended) {
        if (records_[rank].last_seen < newest - records_[rank].heartbeat_limit) blame({rank}, "its heartbeat stopped");
      }
      if (none()) losses_.notes.emplace_back("no rank signed off: the run is still going, or all were killed at once");
    }
    if (!unknown.empty()) {
      losses_.notes.push_back(
          fmt::format("nothing is known of {}, whose journals are not in this folder; use a run "
                      "folder that all nodes share",
                      fold_ranks(unknown)));
    }
  }

  void signalled() {
    const std::vector<int> ranks =
        ranks_where([](const RankRecord& record) { return record.ending == Ending::signalled; });
    if (ranks.empty() || !losses_.reasons.empty()) return;
    losses_.notes.push_back(fmt::format("the run was ended from outside, by {}", records_[ranks.front()].signal));
  }

  const std::vector<RankRecord>& records_;
  const RankRecord& lead_;
  std::set<int> unseen_;
  Losses losses_;
};

}  // namespace

std::string host_of(const std::vector<RankRecord>& records, int rank) {
  const std::vector<std::string>& roster = records.front().roster;
  return records[rank].host.empty() && rank < std::ssize(roster) ? roster[rank] : records[rank].host;
}

Losses find_losses(const std::vector<RankRecord>& records, bool explained) { return Inquest(records).hold(explained); }

}  // namespace preheat
