#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "preheat/config/parallel.hpp"
#include "preheat/report/check.hpp"

namespace preheat {

enum class Verdict { pass, fail, partial };

inline constexpr std::array<std::string_view, 3> kVerdictNames = {"pass", "fail", "partial"};
constexpr std::string_view name(Verdict verdict) { return kVerdictNames.at(static_cast<size_t>(verdict)); }

inline constexpr int kExitPassed = 0;
inline constexpr int kExitFailed = 1;
inline constexpr int kExitUsage = 2;
inline constexpr int kExitLost = 3;

struct Culprit {
  int rank = 0;
  std::string host;  ///< Empty if it could not be known.
  Phase phase = Phase::setup;
  std::string reason;
  std::string excerpt;
};

struct RankReport {
  int rank = 0;
  std::string host;
  std::array<int, kAxes.size()> coordinates{};
  std::vector<int> stages;
  std::string device;  ///< Empty if the rank never got its place.
  std::vector<Check> checks;
  std::map<std::string, std::string> fields;  ///< Further members of the rank's JSON, as JSON text by dotted path.
};

struct PhaseReport {
  Phase phase = Phase::setup;
  Status status = Status::skip;
  double seconds = 0;
};

/// The verdict of a run: the content of report.json.
struct Report {
  std::string run;
  Verdict verdict = Verdict::fail;
  int exit_code = kExitLost;
  std::vector<RankReport> ranks;
  std::vector<Culprit> culprits;
  std::vector<PhaseReport> phases;
  std::vector<std::string> notes;             ///< What went wrong without a culprit, and what could not be known.
  std::map<std::string, std::string> fields;  ///< Further members, such as "compile.rehearsed", as JSON text.
};

/// The time of all the run's phases.
double total_seconds(const Report& report);

/// report.json's text.
std::string render_json(const Report& report);
/// Throws if the text is not a whole report of a schema that this version knows.
Report parse_report(std::string_view text);

/// The summary for a person. Its length does not grow with the world.
std::string render_text(const Report& report);

}  // namespace preheat
