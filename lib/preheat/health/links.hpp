#pragma once

#include <string>
#include <vector>

#include "preheat/device/phase_context.hpp"
#include "preheat/health/link_search.hpp"

namespace preheat {

/// Tests the nodes in pairs, and fails the one whose link is slow or changes data. Collective over the world.
void check_links(const PhaseContext& context);

/// The limits that the config sets for transfers within a group: an axis, or "link".
LinkLimits configured_limits(const HealthConfig& config, const std::string& group);

/// One line on what is wrong with the link to `partner`.
std::string describe_flaw(const LinkFinding& finding, const std::string& partner, double usual_transfer,
                          const HealthConfig& config, const std::string& group);

}  // namespace preheat
