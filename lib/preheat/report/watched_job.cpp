#include "preheat/report/watched_job.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <fstream>
#include <set>

#include "preheat/files/files.hpp"
#include "preheat/report/folding.hpp"
#include "preheat/report/names.hpp"

namespace preheat {
namespace {

std::vector<fs::path> watch_logs(const RunFolder& folder) {
  std::vector<fs::path> logs;
  std::error_code error;
  for (fs::directory_iterator item(folder.watch(), error); !error && item != fs::directory_iterator();
       item.increment(error)) {
    if (item->path().filename().native().ends_with(".watch.jsonl")) logs.push_back(item->path());
  }
  return logs;
}

/// The sum of all ranks' events.
class WatchedEvents {
 public:
  /// Throws if the event is malformed.
  void apply(const nlohmann::json& event) {
    const std::string kind = event.at("event");
    const int rank = event.at("rank");
    if (kind == "build") ++kernels_;
    if (kind == "compile" || kind == "compile_failed") {
      const std::string reason = kind == "compile" ? event.at("reason").get<std::string>()
                                                   : "the compiler raised " + event.at("error").get<std::string>();
      const double time = event.at("time");
      Cause& cause = causes_.try_emplace({event.at("graph").get<std::string>(), reason}, Cause{time}).first->second;
      cause.time = std::min(cause.time, time);
      cause.ranks.insert(rank);
      graphs_ += kind == "compile" ? 1 : 0;
    }
    ranks_.insert(rank);
  }

  void store(Report& report) const {
    if (ranks_.empty()) return;
    std::multimap<double, nlohmann::json> in_order;
    for (const auto& [what, cause] : causes_) {
      in_order.emplace(
          cause.time,
          nlohmann::json{{"graph", what.first}, {"reason", what.second}, {"time", cause.time}, {"ranks", cause.ranks}});
    }
    nlohmann::json compiles = nlohmann::json::array();
    for (const auto& [time, compile] : in_order) compiles.push_back(compile);
    report.fields["watch.ranks"] = std::to_string(ranks_.size());
    report.fields["watch.graphs_compiled"] = std::to_string(graphs_);
    report.fields["watch.kernels_built"] = std::to_string(kernels_);
    report.fields["watch.compiles"] = dump_json(compiles);
  }

 private:
  struct Cause {
    double time = 0;  ///< Of the first rank that had it.
    std::set<int> ranks;
  };

  std::map<std::pair<std::string, std::string>, Cause> causes_;  ///< By graph and reason.
  std::set<int> ranks_;
  int64_t graphs_ = 0;
  int64_t kernels_ = 0;
};

}  // namespace

void add_watched_job(const RunFolder& folder, Report& report) {
  WatchedEvents events;
  for (const fs::path& log : watch_logs(folder)) {
    std::ifstream lines(log);
    for (std::string line; std::getline(lines, line);) {
      try {
        events.apply(nlohmann::json::parse(line));
      } catch (const nlohmann::json::exception&) {  // NOLINT(bugprone-empty-catch): the job may be writing this line
      }
    }
  }
  events.store(report);
}

std::string render_watched_job(const Report& report) {
  constexpr size_t kMostCompiles = 20;
  if (!report.fields.contains("watch.ranks")) return {};
  const auto member = [&](const char* key) { return nlohmann::json::parse(report.fields.at(key)); };
  const int64_t graphs = member("watch.graphs_compiled");
  const int64_t kernels = member("watch.kernels_built");
  std::string text =
      fmt::format("watch: on {}, the job has compiled {}\n", counted(member("watch.ranks").get<int64_t>(), "rank"),
                  graphs + kernels == 0 ? "nothing" : counted(graphs, "graph") + " and " + counted(kernels, "kernel"));
  const nlohmann::json compiles = member("watch.compiles");
  for (size_t i = 0; i < std::min(compiles.size(), kMostCompiles); ++i) {
    text += fmt::format("    {}: {}: {}\n", fold_ranks(compiles[i].at("ranks").get<std::vector<int>>()),
                        compiles[i].at("graph").get<std::string>(), compiles[i].at("reason").get<std::string>());
  }
  if (compiles.size() > kMostCompiles)
    text += fmt::format("    ... and {} more with --json\n", compiles.size() - kMostCompiles);
  if (graphs == 0 && kernels > 0)
    text += "    no graph missed the cache, so a node lacked their kernels, or the job builds its own\n";
  return text;
}

void forget_watched_job(const RunFolder& folder) {
  std::error_code error;
  for (const fs::path& log : watch_logs(folder)) fs::remove(log, error);
}

}  // namespace preheat
