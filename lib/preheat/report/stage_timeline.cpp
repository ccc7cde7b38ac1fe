#include "preheat/report/stage_timeline.hpp"

#include <nlohmann/json.hpp>

#include <fstream>
#include <optional>

#include "preheat/report/judge.hpp"

namespace preheat {
namespace {

/// Times count from the rank's own start of the phase, so that clocks need not agree between hosts.
std::optional<StageTimeline> read_timeline(const RunFolder& folder, int rank, const std::string& run) {
  const std::vector<PhaseRecord> phases = read_journal(folder, rank, run).phases;
  const auto compile = std::ranges::find(phases, Phase::compile, &PhaseRecord::phase);
  if (compile == phases.end()) return std::nullopt;

  StageTimeline timeline{.rank = rank};
  std::vector<Stretch> graphs;
  std::map<std::string, double> loaded;  // by key, since equal layers load one graph many times
  std::ifstream file(folder.timeline(rank));
  for (std::string line; std::getline(file, line);) {
    try {
      const nlohmann::json event = nlohmann::json::parse(line);
      const std::string kind = event.at("event");
      const std::string pass = event.at("pass");
      const double time = event.at("time").get<double>() - compile->started;
      if (timeline.stretches.empty() || timeline.stretches.back().name != pass) {
        timeline.stretches.push_back({.name = pass, .start = time});
        loaded.clear();
      }
      timeline.stretches.back().seconds = time - timeline.stretches.back().start;

      const double seconds = event.value("seconds", 0.0);
      const auto add = [&](Stretch::Kind what) {
        graphs.push_back({what, event.at("graph"), time - seconds, seconds});
      };
      if (kind == "compiled") add(Stretch::Kind::compile);
      if (kind == "compile_failed") add(Stretch::Kind::failed_compile);
      if (kind == "hit") add(Stretch::Kind::load);
      if (kind == "compiled") timeline.compiling += seconds;
      if (kind == "hit") loaded[event.at("key")] = event.value("compile_seconds", 0.0);
    } catch (const nlohmann::json::exception&) {
      continue;  // a kill can leave half a line
    }
  }
  if (timeline.stretches.empty()) return std::nullopt;
  for (const auto& [key, seconds] : loaded) timeline.spared += seconds;
  timeline.stretches.insert(timeline.stretches.end(), graphs.begin(), graphs.end());
  return timeline;
}

}  // namespace

std::vector<StageTimeline> read_stage_timelines(const RunFolder& folder, const Report& report) {
  std::map<int, StageTimeline> longest;
  for (const RankReport& rank : report.ranks) {
    std::optional<StageTimeline> timeline = read_timeline(folder, rank.rank, report.run);
    if (!timeline) continue;
    const auto [entry, is_new] = longest.try_emplace(rank.coordinates.at(static_cast<size_t>(Axis::pp)));
    if (is_new || timeline->compiling > entry->second.compiling) entry->second = std::move(*timeline);
  }
  std::vector<StageTimeline> timelines;
  for (auto& [position, timeline] : longest) timelines.push_back(std::move(timeline));
  return timelines;
}

}  // namespace preheat
