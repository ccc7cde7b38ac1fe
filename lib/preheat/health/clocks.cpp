#include "preheat/health/clocks.hpp"

#include <fmt/format.h>

#include <cmath>

#include "preheat/health/majority.hpp"
#include "preheat/health/units.hpp"

namespace preheat {
namespace {

int64_t microseconds_now() { return std::llround(wall_time() * 1e6); }

/// With an even count, the middle value that is nearer to the first node's: so of two nodes, the second is named.
int64_t median(std::vector<int64_t> values) {
  const int64_t first = values.front();
  std::ranges::sort(values);
  return std::clamp(first, values[(values.size() - 1) / 2], values[values.size() / 2]);
}

}  // namespace

void check_clocks(const PhaseContext& context) {
  const Communicator& leaders = context.cluster.leaders();
  if (leaders.size() == 1) return;
  // There is an instant at which all are inside a barrier. Each clock's reading at that instant lies between its
  // readings before and after, however slow the network or the scheduler is: a delay can hide skew, never invent it.
  leaders.barrier();
  const int64_t before = microseconds_now();
  leaders.barrier();
  const int64_t after = microseconds_now();
  const int64_t ahead = before - median(value_of_each(leaders, after));
  const int64_t behind = median(value_of_each(leaders, before)) - after;

  const double skew = static_cast<double>(std::max(ahead, behind)) / 1e6;
  const double limit = context.config.health.max_clock_skew.count();
  if (skew <= limit) return context.journal.pass("clock", fmt::format("within {} of the others", show_time(limit)));
  context.journal.fail("clock",
                       fmt::format("the clock is {} {} the other nodes', and health.max_clock_skew is {}; check NTP",
                                   show_time(skew), ahead > behind ? "ahead of" : "behind", show_time(limit)));
}

}  // namespace preheat
