// Finds the verdict in a run folder, which may hold the remains of several runs.
#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "preheat/files/files.hpp"
#include "preheat/report/judge.hpp"

namespace preheat {
namespace {

constexpr int kLargestWorld = 1 << 20;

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

/// The first lines of the journal that was begun last.
RankRecord newest_start(const RunFolder& folder) {
  constexpr size_t kFirstLine = 1024;
  RankRecord newest;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder.ranks(), error)) {
    const std::string name = entry.path().filename();
    int rank = -1;
    std::from_chars(name.data(), name.data() + name.size(), rank);
    if (rank < 0) continue;
    RankRecord record = read_any_journal(folder, rank, kFirstLine);
    if (!record.run.empty() && record.started > newest.started) newest = std::move(record);
  }
  return newest;
}

Report verdict_from_journals(const RunFolder& folder, const std::string& why) {
  const RankRecord newest = newest_start(folder);
  if (newest.run.empty()) return {.notes = {why + ", and there are no journals: no rank started with this run folder"}};
  std::vector<RankRecord> records;
  for (int rank = 0; rank < newest.world; ++rank) records.push_back(read_journal(folder, rank, newest.run));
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

Report read_verdict(const RunFolder& folder) {
  // Every rank removes report.json as it starts, so one that is there belongs to the newest run.
  std::error_code error;
  if (!fs::exists(folder.report(), error))
    return verdict_from_journals(folder, "there is no " + folder.report().string());
  try {
    return parse_report(read_file(folder.report()));
  } catch (const std::exception& damage) {
    return verdict_from_journals(folder,
                                 fmt::format("{} cannot be used ({})", folder.report().string(), damage.what()));
  }
}

}  // namespace preheat
