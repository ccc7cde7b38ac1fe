#include "preheat/health/versions.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "preheat/cache/fingerprint.hpp"
#include "preheat/health/majority.hpp"

namespace preheat {
namespace {

// A job can run on nodes that differ in these, though they cannot share compiled code.
constexpr std::array<std::string_view, 3> kMayDiffer = {"compiler", "cpu", "gpu"};

/// The same tags on every node.
std::map<std::string, std::string> own_versions(const PhaseContext& context) {
  Fingerprint fingerprint = take_fingerprint(context.config.job.command, context.site);
  std::map<std::string, std::string> versions = {{"mpi", mpi_version()}};
  versions.merge(fingerprint.fields);
  versions.merge(fingerprint.facts);
  return versions;
}

}  // namespace

void check_versions(const PhaseContext& context) {
  const Communicator& leaders = context.cluster.leaders();
  if (leaders.size() == 1) return;
  std::vector<std::string> faults;
  std::vector<std::string> oddities;
  for (const auto& [tag, own] : own_versions(context)) {
    const Majority usual = find_majority(leaders.all_gather(own));
    if (own == usual.value) continue;
    const bool may_differ = std::ranges::find(kMayDiffer, tag) != kMayDiffer.end();
    (may_differ ? oddities : faults)
        .push_back(fmt::format("{} is {} here, but {} on {} of {} nodes{}", tag, own, usual.value, usual.count,
                               leaders.size(), usual.tied ? " (a tie, which the lower rank wins)" : ""));
  }
  if (!faults.empty()) {
    context.journal.fail("versions", fmt::to_string(fmt::join(faults, "; ")));
  } else if (!oddities.empty()) {
    context.journal.warn("versions", fmt::format("{}; compiled code may not carry over", fmt::join(oddities, "; ")));
  } else {
    context.journal.pass("versions", "the same as on most nodes");
  }
}

}  // namespace preheat
