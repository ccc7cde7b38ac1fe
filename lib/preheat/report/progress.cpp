#include "preheat/report/progress.hpp"

#include <fmt/format.h>

#include <cstdio>
#include <map>

#include "preheat/report/folding.hpp"
#include "preheat/report/markup.hpp"

namespace preheat {
namespace {

constexpr double kTerminalInterval = 0.25;
constexpr double kLogInterval = 30;
constexpr size_t kTerminalWidth = 79;  // the launcher hides the real width, and a line that wraps cannot be rewritten
constexpr std::string_view kClearLine = "\r\033[K";

void show(const std::string& text) {
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

/// An activity is written "step: detail". A log gets a line for each step, not for each detail.
std::string step_of(const RankRecord& record) {
  return fmt::format("{} {}", name(record.phase()), record.activity.substr(0, record.activity.find(':')));
}

}  // namespace

std::string describe_progress(const std::vector<RankRecord>& records) {
  constexpr size_t kMostActivities = 3;
  const Phase phase = records.front().phase();
  std::map<std::string_view, std::vector<int>> ranks_by_activity;
  for (const RankRecord& record : records) {
    if (record.phase() == phase && !record.activity.empty()) ranks_by_activity[record.activity].push_back(record.rank);
  }
  std::string text(name(phase));
  size_t shown = 0;
  for (const auto& [activity, ranks] : ranks_by_activity) {
    if (++shown > kMostActivities) return text + ", ...";
    text += fmt::format("{} {}", shown == 1 ? ":" : ",", printable(activity));
    if (ranks_by_activity.size() > 1) text += fmt::format(" ({})", fold_ranks(ranks));
  }
  return text;
}

void Progress::update(const std::vector<RankRecord>& records) {
  const double now = wall_time();
  const std::string step = step_of(records.front());
  if (step == step_ && now - shown_at_ < (terminal_ ? kTerminalInterval : kLogInterval)) return;
  step_ = step;
  shown_at_ = now;
  const std::string line = fmt::format("preheat: [{:4.0f} s] {}", now - started_, describe_progress(records));
  show(terminal_ ? fmt::format("{}{}", kClearLine, line.substr(0, kTerminalWidth)) : line + '\n');
}

void Progress::finish(const std::string& text) const { show(std::string(terminal_ ? kClearLine : "\n") + text); }

}  // namespace preheat
