// Finds the verdict in a run folder, which may hold the remains of several runs.
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <thread>

#include "preheat/files/files.hpp"
#include "preheat/report/judge.hpp"

namespace preheat {
namespace {

constexpr int kLargestWorld = 1 << 20;
constexpr size_t kFirstLine = 1024;

RankRecord read_any_journal(const RunFolder& folder, int rank, size_t limit) {
  RankRecord record;
  try {
    record.apply_lines(read_file(folder.journal(rank), limit));
  } catch (const std::system_error&) {
    return {};
  }
  const bool sound = record.rank == rank && rank < record.world && record.world <= kLargestWorld;
  return sound ? record : RankRecord();
}

std::vector<int> ranks_with_folders(const RunFolder& folder) {
  std::vector<int> ranks;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder.ranks(), error)) {
    const std::string name = entry.path().filename();
    int rank = -1;
    std::from_chars(name.data(), name.data() + name.size(), rank);
    if (rank >= 0) ranks.push_back(rank);
  }
  return ranks;
}

/// The first lines of the journal that was begun last.
RankRecord newest_start(const RunFolder& folder) {
  RankRecord newest;
  for (const int rank : ranks_with_folders(folder)) {
    RankRecord record = read_any_journal(folder, rank, kFirstLine);
    if (!record.run.empty() && record.started > newest.started) newest = std::move(record);
  }
  return newest;
}

Report verdict_from_journals(const RunFolder& folder, const std::string& why) {
  const RankRecord newest = newest_start(folder);
  if (newest.run.empty()) return {.notes = {why + ", and there are no journals: no rank started with this run folder"}};
  std::vector<RankRecord> records;
  for (int rank = 0; rank < newest.world; ++rank) {
    RankRecord record = read_journal(folder, rank, newest.run);
    records.push_back(record.world == newest.world ? std::move(record) : RankRecord{.rank = rank});
  }
  add_planned_hosts(folder, records);
  Report report = judge(records);
  report.notes.push_back(why + ", so this verdict was worked out from the journals");
  if (report.verdict != Verdict::fail) {
    report.verdict = Verdict::fail;
    report.exit_code = kExitLost;
  }
  return report;
}

}  // namespace

RankRecord read_journal(const RunFolder& folder, int rank, const std::string& run) {
  RankRecord record = read_any_journal(folder, rank, std::string::npos);
  return record.run == run ? record : RankRecord{.rank = rank};
}

void add_planned_hosts(const RunFolder& folder, std::vector<RankRecord>& records) {
  std::ifstream file(folder.root / "placement");
  std::vector<std::string> hosts;
  for (std::string host; hosts.size() <= records.size() && std::getline(file, host);) hosts.push_back(host);
  const auto agrees = [](const RankRecord& record, const std::string& host) {
    return record.host.empty() || record.host == host;
  };
  if (records.front().roster.empty() && std::ranges::equal(records, hosts, agrees)) records.front().roster = hosts;
}

void outdate_earlier_run(const RunFolder& folder, int rank, int world) {
  fs::remove(folder.report());
  fs::remove(folder.env_script());
  if (rank != 0) return;
  // No rank of this run will replace these, and a node with a fast clock can make one seem the newest.
  for (const int other : ranks_with_folders(folder)) {
    if (other >= world) fs::remove(folder.journal(other));
  }
}

void await_verdict(const RunFolder& folder) {
  constexpr std::chrono::duration<double> kInterval(0.1);
  constexpr double kTimeForLastWords = 3;
  // Rank 0 gives a verdict as long as its heartbeat goes on. Until it has started, any other rank stands in for it.
  // Silence is counted in looks, so neither a wrong clock nor a suspension of the whole job can imitate it.
  RankRecord watched;
  uintmax_t size = 0;
  double quiet = 0;
  std::error_code error;
  for (; !fs::exists(folder.report(), error); std::this_thread::sleep_for(kInterval)) {
    RankRecord lead = read_any_journal(folder, 0, kFirstLine);
    if (!lead.run.empty()) watched = std::move(lead);
    if (watched.run.empty()) watched = newest_start(folder);
    if (watched.run.empty()) continue;
    const uintmax_t size_now = fs::file_size(folder.journal(watched.rank), error);
    quiet = std::exchange(size, size_now) == size_now ? quiet + kInterval.count() : 0;
    if (quiet > watched.heartbeat_limit + kTimeForLastWords) return;
  }
}

Report read_verdict(const RunFolder& folder) {
  std::error_code error;
  if (!fs::exists(folder.report(), error)) {
    return verdict_from_journals(folder, "there is no " + folder.report().string());
  }
  try {
    Report report = parse_report(read_file(folder.report()));
    // Every rank removes report.json as it starts, but an earlier run's rank 0 may have been slow to write its own.
    const std::string latest = read_any_journal(folder, 0, kFirstLine).run;
    if (!latest.empty() && latest != report.run) throw std::runtime_error("it is an earlier run's");
    return report;
  } catch (const std::exception& damage) {
    return verdict_from_journals(folder,
                                 fmt::format("{} cannot be used ({})", folder.report().string(), damage.what()));
  }
}

}  // namespace preheat
