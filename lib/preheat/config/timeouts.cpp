#include "preheat/config/timeouts.hpp"

#include "preheat/config/encoding.hpp"

namespace preheat {

Timeouts read_timeouts(const Setting& section) {
  std::vector<std::string_view> keys(kPhaseNames.begin(), kPhaseNames.end());
  keys.emplace_back("heartbeat");
  section.allow_keys(keys);
  Timeouts timeouts;
  if (const Setting* heartbeat = section.find("heartbeat")) {
    timeouts.heartbeat = heartbeat->duration();
    if (timeouts.heartbeat < Seconds(1)) heartbeat->fail("must be at least 1s");
  }
  for (size_t i = 0; i < kPhases.size(); ++i) {
    if (const Setting* limit = section.find(kPhaseNames.at(i))) timeouts.phases.at(i) = limit->duration();
  }
  return timeouts;
}

PREHEAT_ENCODE(Timeouts, heartbeat, phases)

}  // namespace preheat
