#include "preheat/report/judge.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "preheat/report/folding.hpp"
#include "preheat/report/judge_losses.hpp"
#include "preheat/report/names.hpp"

namespace preheat {
namespace {

const std::string kHealthyField = "cluster.healthy";
const std::string kBadHostsField = "cluster.bad_hosts";

const Check* first_failure(const RankRecord& record, std::initializer_list<Fault> faults) {
  const auto found = std::ranges::find_if(record.checks, [&](const Check& check) {
    return check.status == Status::fail && std::ranges::count(faults, check.fault) > 0;
  });
  return found == record.checks.end() ? nullptr : &*found;
}

bool any_failure(const std::vector<RankRecord>& records, std::initializer_list<Fault> faults) {
  return std::ranges::any_of(records,
                             [&](const RankRecord& record) { return first_failure(record, faults) != nullptr; });
}

/// The check that makes each rank a culprit, or null. A scheduler signals a rank's children along with it, so in a
/// run that was signalled the end of a rehearsed job, a compiler or the fallback is no one's fault.
std::vector<const Check*> own_failures(const std::vector<RankRecord>& records) {
  const bool signalled = std::ranges::count(records, Ending::signalled, &RankRecord::ending) > 0;
  std::vector<const Check*> failures;
  for (const RankRecord& record : records) {
    const Check* check = first_failure(record, {Fault::own, Fault::timeout});
    const bool excused = check != nullptr && signalled && check->fault == Fault::own &&
                         (check->phase == Phase::compile || check->phase == Phase::gemm);
    failures.push_back(excused ? nullptr : check);
  }
  return failures;
}

/// One note for each of the first few distinct failures of this kind, with its hosts unless all ranks have it.
void note_failures(const std::vector<RankRecord>& records, Fault fault, Report& report) {
  const size_t most = report.notes.size() + 4;
  std::map<std::string, std::vector<int>> ranks_by_detail;
  for (const RankRecord& record : records) {
    if (const Check* check = first_failure(record, {fault})) ranks_by_detail[check->detail].push_back(record.rank);
  }
  for (const auto& [detail, ranks] : ranks_by_detail) {
    if (report.notes.size() == most) break;
    std::vector<std::string> hosts;
    for (const int rank : ranks) hosts.push_back(records[rank].host);
    const bool general = ranks.size() == records.size() || !records[ranks.front()].joined;
    report.notes.push_back(general ? detail
                                   : fmt::format("{} on {}: {}", fold_ranks(ranks), fold_hosts(hosts), detail));
  }
}

void add_ranks(const std::vector<RankRecord>& records, Report& report) {
  std::map<std::string, int64_t> sums;
  for (int rank = 0; rank < std::ssize(records); ++rank) {
    const RankRecord& record = records[rank];
    report.ranks.push_back({.rank = rank,
                            .host = host_of(records, rank),
                            .coordinates = record.coordinates,
                            .stages = record.stages,
                            .device = record.device,
                            .checks = record.checks,
                            .fields = record.rank_states});
    if (report.run.empty()) report.run = record.run;
    report.fields.insert(record.run_states.begin(), record.run_states.end());
    for (const auto& [field, amount] : record.counts) sums[field] += amount;
  }
  for (const auto& [field, sum] : sums) report.fields[field] = std::to_string(sum);
}

void add_phases(const std::vector<RankRecord>& records, Report& report) {
  struct Tally {
    size_t began = 0, finished = 0, passed = 0, skipped = 0, failed = 0;
    double seconds = 0;
  };
  std::map<Phase, Tally> tallies;
  for (const RankRecord& record : records) {
    for (const PhaseRecord& phase : record.phases) {
      Tally& tally = tallies[phase.phase];
      ++tally.began;
      tally.finished += phase.finished ? 1 : 0;
      tally.seconds = std::max(tally.seconds, phase.seconds);
    }
    for (const Check& check : record.checks) {
      Tally& tally = tallies[check.phase];
      ++(check.status == Status::pass ? tally.passed : check.status == Status::skip ? tally.skipped : tally.failed);
    }
  }
  for (const Culprit& culprit : report.culprits) ++tallies[culprit.phase].failed;
  for (const Phase phase : kPhases) {
    const Tally& tally = tallies[phase];
    Status status = Status::pass;
    if (tally.began == 0 || (tally.passed == 0 && tally.skipped > 0)) status = Status::skip;
    if (tally.failed > 0 || tally.finished < tally.began) status = Status::fail;
    report.phases.push_back({phase, status, tally.seconds});
  }
}

/// A lost rank's phase. One that left no journal was wherever the others were.
Phase phase_of(const std::vector<RankRecord>& records, int rank) {
  const auto spoke = std::ranges::find_if(records, [](const RankRecord& record) { return !record.run.empty(); });
  return records[rank].run.empty() && spoke != records.end() ? spoke->phase() : records[rank].phase();
}

/// The GPU or a cached kernel is wrong. Either would harm the job, but only one is the host's fault.
bool failed_to_launch(const RankRecord& record) {
  return std::ranges::any_of(record.checks, [](const Check& check) {
    return check.phase == Phase::gemm && check.status == Status::fail && check.name == kLaunchCheck;
  });
}

/// What a scheduler needs to know: whether the job may use these nodes, and which of them it should avoid.
void add_cluster(const std::vector<RankRecord>& records, const Losses& losses, Report& report) {
  std::set<std::string> bad;
  for (const Culprit& culprit : report.culprits) {
    const bool by_job =
        culprit.phase == Phase::compile || culprit.phase == Phase::gemm || culprit.phase == Phase::publish;
    if (!by_job || losses.reasons.contains(culprit.rank)) bad.insert(culprit.host);
  }
  const auto status = [&](Phase phase) { return report.phases.at(static_cast<size_t>(phase)).status; };
  const bool all_signed_off = std::ranges::none_of(
      records, [](const RankRecord& record) { return record.ending == Ending::none || record.ending == Ending::died; });
  const bool healthy = all_signed_off && bad.empty() && status(Phase::health) == Status::pass &&
                       status(Phase::stage) != Status::fail && status(Phase::capture) != Status::fail &&
                       std::ranges::none_of(records, failed_to_launch);
  bad.erase("");
  report.fields[kHealthyField] = dump_json(healthy);
  report.fields[kBadHostsField] = dump_json(bad);
}

}  // namespace

Report judge(const std::vector<RankRecord>& records) {
  Report report;
  add_ranks(records, report);
  if (any_failure(records, {Fault::usage})) {
    report.exit_code = kExitUsage;
    note_failures(records, Fault::usage, report);
    add_phases(records, report);
    add_cluster(records, {}, report);
    return report;
  }

  const bool finished = std::ranges::all_of(
      records, [](const RankRecord& record) { return record.ending == Ending::finished && record.silent.empty(); });
  const std::vector<const Check*> failures = own_failures(records);
  const bool failed = std::ranges::any_of(failures, std::identity());
  Losses losses = finished ? Losses() : find_losses(records, failed);
  for (int rank = 0; rank < std::ssize(records); ++rank) {
    const std::string& host = report.ranks[rank].host;
    if (const auto lost = losses.reasons.find(rank); lost != losses.reasons.end()) {
      report.culprits.push_back({rank, host, phase_of(records, rank), lost->second});
    } else if (const Check* check = failures[rank]) {
      report.culprits.push_back({rank, host, check->phase, check->name + ": " + check->detail, check->excerpt});
    }
  }
  report.notes = std::move(losses.notes);
  if (report.culprits.empty()) note_failures(records, Fault::consequence, report);

  if (!losses.reasons.empty() || any_failure(records, {Fault::timeout}) || (!finished && !failed)) {
    report.exit_code = kExitLost;
  } else if (failed || any_failure(records, {Fault::consequence})) {
    report.exit_code = kExitFailed;
  } else if (any_failure(records, {Fault::partial})) {
    report.verdict = Verdict::partial;
    report.exit_code = kExitFailed;
  } else {
    report.verdict = Verdict::pass;
    report.exit_code = kExitPassed;
  }
  add_phases(records, report);
  add_cluster(records, losses, report);
  return report;
}

bool cluster_is_healthy(const Report& report) {
  const auto found = report.fields.find(kHealthyField);
  return found != report.fields.end() && found->second == "true";
}

std::vector<std::string> bad_hosts(const Report& report) {
  const auto found = report.fields.find(kBadHostsField);
  if (found == report.fields.end()) return {};
  return nlohmann::json::parse(found->second);
}

}  // namespace preheat
