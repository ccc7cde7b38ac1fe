#pragma once

#include <string>

#include "preheat/report/report.hpp"

namespace preheat {

/// The verdict as JUnit XML: a suite for each phase, with a case for each check over all its ranks, and a suite whose
/// one case is the verdict itself. So there is a failure if, and only if, the run did not pass.
std::string render_junit(const Report& report);

}  // namespace preheat
