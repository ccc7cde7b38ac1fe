#include "preheat/run/conclusion.hpp"

#include <algorithm>

#include "preheat/files/files.hpp"
#include "preheat/report/echo.hpp"
#include "preheat/report/judge.hpp"

namespace preheat {
namespace {

constexpr Seconds kSignalledPatience(2);
constexpr Seconds kUnconnectedPatience(1);
constexpr Seconds kJournalInterval(0.05);

}  // namespace

Conclusion::Conclusion(const Launch& launch, RunFolder folder)
    : run_(launch.run), folder_(std::move(folder)), progress_(output_is_terminal(launch)), records_(launch.world) {
  for (int rank = 0; rank < launch.world; ++rank) {
    records_[rank].rank = rank;
    awaited_.insert(awaited_.end(), rank);
  }
}

Seconds Conclusion::patience(const Timeouts& timeouts) {
  return std::clamp(timeouts.heartbeat / 2, Seconds(2), Seconds(8));
}

void Conclusion::announce_lost_lead(const RunFolder& folder) {
  echo_line("preheat",
            "rank 1 no longer hears rank 0; for the verdict, run: preheat report " + shell_quote(folder.root));
}

void Conclusion::expect_all() { heard_.assign(records_.size(), Deadline::Clock::now()); }

void Conclusion::hear(int rank, std::string_view events) {
  RankRecord& record = records_[rank];
  record.apply_lines(events);
  if (!heard_.empty()) heard_[rank] = Deadline::Clock::now();
  if (record.ending == Ending::none) return;
  awaited_.erase(rank);
  troubled_ |= record.ending != Ending::finished;
  signalled_ |= record.ending == Ending::signalled;
  if (signalled_ && answers_due_ && answers_due_->left() > kSignalledPatience) {
    answers_due_ = Deadline::after(kSignalledPatience);
  }
}

std::map<int, int64_t> Conclusion::newly_silent(const Timeouts& timeouts, Deadline::Clock::time_point now) {
  const bool answers_late = answers_due_ && answers_due_->passed() && !signalled_;
  std::map<int, int64_t> silent;
  for (const int rank : awaited_) {
    if (rank != 0 && (answers_late || now - heard_[rank] > timeouts.heartbeat)) silent[rank] = records_[rank].beats;
  }
  for (const auto& [rank, last_beat] : silent) awaited_.erase(rank);
  troubled_ |= !silent.empty();
  return silent;
}

void Conclusion::begin_stop(const Timeouts& timeouts) {
  answers_due_ = Deadline::after(heard_.empty() ? kUnconnectedPatience
                                 : signalled_   ? kSignalledPatience
                                                : patience(timeouts));
}

void Conclusion::read_journals_of_the_unended() {
  for (RankRecord& record : records_) {
    if (record.ending != Ending::none) continue;
    RankRecord written = read_journal(folder_, record.rank, run_);
    if (!written.run.empty() && written.last_seen >= record.last_seen) record = std::move(written);
  }
}

bool Conclusion::ready() {
  if (awaited_.empty()) return true;
  if (!stopping()) return false;
  if (signalled_ || heard_.empty()) {
    if (answers_due_->passed()) return true;
    // mpirun follows TERM with KILL in a quarter of a second. If it lost a rank, that is all the time to name it.
    if (!next_look_.passed()) return false;
    next_look_ = Deadline::after(kJournalInterval);
    return std::ranges::any_of(awaited_,
                               [&](int rank) { return read_journal(folder_, rank, run_).ending == Ending::died; });
  }
  return false;
}

std::optional<int> Conclusion::conclude_if_ready() {
  if (!ready()) {
    if (!stopping()) progress_.update(records_);
    return std::nullopt;
  }
  read_journals_of_the_unended();
  add_planned_hosts(folder_, records_);
  Report report = judge(records_);
  try {
    replace_file(folder_.report(), render_json(report));
  } catch (const std::exception& error) {
    if (report.exit_code != kExitUsage) report.notes.emplace_back(error.what());
    if (report.exit_code == kExitPassed) report.exit_code = kExitLost;
    report.verdict = Verdict::fail;
  }
  progress_.finish(render_text(report));
  return report.exit_code;
}

}  // namespace preheat
