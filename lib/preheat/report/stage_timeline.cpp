#include "preheat/report/stage_timeline.hpp"

#include <nlohmann/json.hpp>

#include <fstream>
#include <functional>
#include <map>
#include <optional>

#include "preheat/report/judge.hpp"

namespace preheat {
namespace {

/// Parses only the lines that can count, since it is asked of every rank.
double seconds_compiling(const RunFolder& folder, int rank) {
  double seconds = 0;
  std::ifstream file(folder.timeline(rank));
  for (std::string line; std::getline(file, line);) {
    if (line.find(R"("compiled")") == std::string::npos) continue;
    try {
      const nlohmann::json event = nlohmann::json::parse(line);
      if (event.at("event") == "compiled") seconds += event.value("seconds", 0.0);
    } catch (const nlohmann::json::exception&) {
      continue;  // a kill can leave half a line
    }
  }
  return seconds;
}

/// Times count from the rank's own start of the phase, so that clocks need not agree between hosts.
std::optional<StageTimeline> read_timeline(const RunFolder& folder, int rank, const std::string& run) {
  std::ifstream file(folder.timeline(rank));
  if (!file) return std::nullopt;
  const std::vector<PhaseRecord> phases = read_journal(folder, rank, run).phases;
  const auto compile = std::ranges::find(phases, Phase::compile, &PhaseRecord::phase);
  if (compile == phases.end()) return std::nullopt;

  StageTimeline timeline{.rank = rank};
  std::vector<Stretch> graphs;
  std::map<std::string, double> loaded;  // by key, since equal layers load one graph many times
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
  std::map<int, std::multimap<double, int, std::greater<>>> longest_first;
  for (const RankReport& rank : report.ranks) {
    const int position = rank.coordinates.at(static_cast<size_t>(Axis::pp));
    longest_first[position].emplace(seconds_compiling(folder, rank.rank), rank.rank);
  }
  std::vector<StageTimeline> timelines;
  for (const auto& [position, ranks] : longest_first) {
    for (const auto& [seconds, rank] : ranks) {
      if (std::optional<StageTimeline> timeline = read_timeline(folder, rank, report.run)) {
        timelines.push_back(std::move(*timeline));
        break;
      }
    }
  }
  return timelines;
}

}  // namespace preheat
