#pragma once

#include <string>
#include <vector>

#include "preheat/process/environment.hpp"

namespace preheat {

/// Throws UsageError, with the command to use instead, for one that is a launcher and not a single rank's program.
void refuse_launchers(const std::vector<std::string>& command);

/// What keeps this node from starting the command at the site; empty if nothing does.
std::string obstacle_to(const std::vector<std::string>& command, const JobSite& site);

}  // namespace preheat
