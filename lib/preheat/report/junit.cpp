#include "preheat/report/junit.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "preheat/report/folding.hpp"
#include "preheat/report/markup.hpp"
#include "preheat/report/names.hpp"

namespace preheat {
namespace {

struct Case {
  std::string name;
  Status status = Status::skip;
  std::string message;
  std::string body;
};

/// One check, over all the ranks that made it.
class CheckTally {
 public:
  explicit CheckTally(const Check& first) : shown_(&first) {}

  const std::string& name() const { return shown_->name; }

  void add(const RankReport& rank, const Check& check) {
    if (weight(check) < weight(*shown_)) return;
    if (weight(check) > weight(*shown_)) *this = CheckTally(check);
    ranks_.push_back(rank.rank);
    hosts_.push_back(rank.host);
  }

  Case to_case() const {
    return {name(), shown_->status, fmt::format("{} on {}: {}", fold_ranks(ranks_), fold_hosts(hosts_), shown_->detail),
            shown_->excerpt};
  }

 private:
  /// The weightiest outcome stands for the check: a cause before its consequences, a warning before a pass.
  static int weight(const Check& check) {
    if (check.status == Status::fail) return check.fault == Fault::consequence ? 3 : 4;
    return check.status == Status::skip ? 0 : check.warning ? 2 : 1;
  }

  const Check* shown_;
  std::vector<int> ranks_;
  std::vector<std::string> hosts_;
};

std::vector<Case> cases_of(const Report& report, Phase phase) {
  std::vector<CheckTally> tallies;
  for (const RankReport& rank : report.ranks) {
    for (const Check& check : rank.checks) {
      if (check.phase != phase) continue;
      const auto found = std::ranges::find(tallies, check.name, &CheckTally::name);
      (found != tallies.end() ? *found : tallies.emplace_back(check)).add(rank, check);
    }
  }
  std::vector<Case> cases;
  for (const CheckTally& tally : tallies) cases.push_back(tally.to_case());
  if (cases.empty()) cases.push_back({.name = std::string(name(phase)), .message = "no check ran"});
  return cases;
}

Case verdict_case(const Report& report) {
  Case verdict{.name = "verdict", .status = report.verdict == Verdict::pass ? Status::pass : Status::fail};
  verdict.message = fmt::format("{} (exit {})", name(report.verdict), report.exit_code);
  if (!report.culprits.empty()) {
    const Culprit& first = report.culprits.front();
    verdict.message += fmt::format(": rank {} on {}, in {}: {}", first.rank, fold_hosts({first.host}),
                                   name(first.phase), first.reason);
  }
  verdict.body = render_text(report);
  return verdict;
}

std::string render_suite(std::string_view suite, double seconds, const std::vector<Case>& cases) {
  const auto count = [&](Status status) { return std::ranges::count(cases, status, &Case::status); };
  std::string xml = fmt::format(
      "  <testsuite name=\"{}\" tests=\"{}\" failures=\"{}\" errors=\"0\" skipped=\"{}\" time=\"{:.3f}\">\n", suite,
      cases.size(), count(Status::fail), count(Status::skip), seconds);
  for (const Case& each : cases) {
    xml += fmt::format(R"(    <testcase classname="preheat.{}" name="{}">)", suite, escaped(each.name));
    if (each.status == Status::fail) {
      xml += fmt::format(R"(<failure message="{}">{}</failure>)", escaped(each.message), escaped(each.body));
    } else if (each.status == Status::skip) {
      xml += fmt::format(R"(<skipped message="{}"/>)", escaped(each.message));
    } else {
      xml += fmt::format("<system-out>{}</system-out>", escaped(each.body.empty() ? each.message : each.body));
    }
    xml += "</testcase>\n";
  }
  return xml + "  </testsuite>\n";
}

}  // namespace

std::string render_junit(const Report& report) {
  std::string xml = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"preheat\">\n";
  xml += render_suite("run", 0, {verdict_case(report)});
  for (const PhaseReport& phase : report.phases) {
    xml += render_suite(name(phase.phase), phase.seconds, cases_of(report, phase.phase));
  }
  return xml + "</testsuites>\n";
}

}  // namespace preheat
