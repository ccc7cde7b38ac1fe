#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <span>

#include "preheat/report/folding.hpp"
#include "preheat/report/markup.hpp"
#include "preheat/report/names.hpp"
#include "preheat/report/report.hpp"
#include "preheat/report/watched_job.hpp"

namespace preheat {
namespace {

constexpr size_t kMostRows = 8;
constexpr size_t kMostExcerpts = 2;

/// Ranks that have something in common, and the first one's account of it.
struct Fold {
  std::string key;
  std::string text;
  std::string excerpt;
  std::vector<int> ranks;
  std::vector<std::string> hosts;

  std::string who() const { return fmt::format("{} on {}", fold_ranks(ranks), fold_hosts(hosts)); }
};

/// Folds, in the order in which they first appear.
class Folds {
 public:
  Fold& add(const std::string& key, int rank, const std::string& host) {
    const auto [entry, is_new] = index_.try_emplace(key, folds_.size());
    if (is_new) folds_.push_back({.key = key});
    Fold& fold = folds_[entry->second];
    if (fold.ranks.empty() || fold.ranks.back() != rank) fold.ranks.push_back(rank);
    fold.hosts.push_back(host);
    return fold;
  }

  std::span<const Fold> shown() const { return std::span(folds_).first(std::min(folds_.size(), kMostRows)); }
  std::string rest() const {
    return folds_.size() > kMostRows ? fmt::format("... and {} more in report.json\n", folds_.size() - kMostRows) : "";
  }

 private:
  std::map<std::string, size_t> index_;
  std::vector<Fold> folds_;
};

std::string indented(const std::string& lines) {
  std::string text = "    | ";
  for (const char letter : lines) text += letter == '\n' ? std::string("\n    | ") : std::string(1, letter);
  return text + '\n';
}

/// The phase's own summary if it left one, or else the names of its checks.
std::string phase_summary(const Report& report, Phase phase) {
  if (const auto found = report.fields.find(fmt::format("{}.summary", name(phase))); found != report.fields.end()) {
    return found->second.substr(1, found->second.size() - 2);  // without JSON's quotes
  }
  std::vector<std::string_view> names;
  for (const Check& check : report.ranks.front().checks) {
    if (check.phase == phase && check.status != Status::skip && std::ranges::count(names, check.name) == 0) {
      names.emplace_back(check.name);
    }
  }
  constexpr size_t kWidest = 72;
  const std::string list = fmt::to_string(fmt::join(names, ", "));
  return list.size() <= kWidest ? list : counted(std::ssize(names), "check");
}

std::string phase_table(const Report& report) {
  std::vector<std::vector<std::string>> rows = {{"phase", "result", "   time", ""}};
  for (const PhaseReport& phase : report.phases) {
    auto& row = rows.emplace_back(std::vector{std::string(name(phase.phase)), std::string(name(phase.status))});
    if (phase.status != Status::skip) row.push_back(fmt::format("{:5.1f} s", phase.seconds));
    if (phase.status == Status::pass) row.push_back(phase_summary(report, phase.phase));
  }
  return render_table(rows);
}

std::string rank_table(const Report& report) {
  std::map<int, Phase> blamed;
  for (const Culprit& culprit : report.culprits) blamed.emplace(culprit.rank, culprit.phase);
  Folds folds;
  for (const RankReport& rank : report.ranks) {
    std::string outcome = report.verdict == Verdict::pass ? "passed" : "not at fault";
    if (rank.checks.empty() && report.verdict != Verdict::pass) outcome = "no result";
    if (blamed.contains(rank.rank)) outcome = fmt::format("FAILED in {}", name(blamed.at(rank.rank)));
    folds.add(outcome, rank.rank, rank.host);
  }
  std::vector<std::vector<std::string>> rows = {{"ranks", "hosts", "stages", "device", "result"}};
  for (const Fold& fold : folds.shown()) {
    std::vector<int> stages;
    std::set<std::string> devices;
    for (const RankReport& rank : report.ranks) {
      if (!std::ranges::binary_search(fold.ranks, rank.rank) || rank.device.empty()) continue;
      stages.insert(stages.end(), rank.stages.begin(), rank.stages.end());
      devices.insert(rank.device.substr(0, rank.device.find(':')));
    }
    rows.push_back({fold_numbers(fold.ranks), fold_hosts(fold.hosts), fold_numbers(stages),
                    fmt::to_string(fmt::join(devices, ",")), fold.key});
  }
  return render_table(rows) + folds.rest();
}

std::string warnings(const Report& report) {
  Folds folds;
  for (const RankReport& rank : report.ranks) {
    for (const Check& check : rank.checks) {
      if (!check.warning && !check.partial()) continue;
      Fold& fold =
          folds.add(fmt::format("{}: {}", check.partial() ? "partial" : "warning", check.name), rank.rank, rank.host);
      if (fold.text.empty()) fold.text = check.detail;
    }
  }
  std::string text;
  for (const Fold& fold : folds.shown()) text += fmt::format("{}, {}: {}\n", fold.key, fold.who(), fold.text);
  return text + folds.rest();
}

std::string culprits(const Report& report) {
  Folds folds;
  for (const Culprit& culprit : report.culprits) {
    Fold& fold = folds.add(fmt::format("in {}: {}", name(culprit.phase), culprit.reason), culprit.rank, culprit.host);
    if (fold.excerpt.empty()) fold.excerpt = culprit.excerpt;
  }
  std::string text;
  size_t excerpts = 0;
  for (const Fold& fold : folds.shown()) {
    text += fmt::format("culprit: {}, {}\n", fold.who(), fold.key);
    if (!fold.excerpt.empty() && ++excerpts <= kMostExcerpts) text += indented(fold.excerpt);
  }
  return text + folds.rest();
}

std::string last_line(const Report& report) {
  if (report.verdict != Verdict::pass) {
    return fmt::format("preheat: {} (exit {})\n", report.verdict == Verdict::fail ? "FAIL" : "PARTIAL",
                       report.exit_code);
  }
  std::set<std::string_view> hosts;
  for (const RankReport& rank : report.ranks) hosts.insert(rank.host);
  return fmt::format("preheat: PASS: {} on {} in {:.1f} s\n", counted(std::ssize(report.ranks), "rank"),
                     counted(std::ssize(hosts), "node"), total_seconds(report));
}

}  // namespace

double total_seconds(const Report& report) {
  double seconds = 0;
  for (const PhaseReport& phase : report.phases) seconds += phase.seconds;
  return seconds;
}

std::string render_text(const Report& report) {
  std::string text;
  const bool refused = report.exit_code == kExitUsage;
  if (!refused && !report.ranks.empty()) text = phase_table(report) + '\n' + rank_table(report) + '\n';
  text += warnings(report) + render_watched_job(report) + culprits(report);
  for (const std::string& note : report.notes) text += fmt::format("{}: {}\n", refused ? "error" : "note", note);
  return printable(text + last_line(report), "\t\n");
}

}  // namespace preheat
