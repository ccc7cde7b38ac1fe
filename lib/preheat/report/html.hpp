#pragma once

#include <string>
#include <vector>

#include "preheat/report/report.hpp"
#include "preheat/report/stage_timeline.hpp"

namespace preheat {

/// One page with the verdict, the ranks by host, a timeline and the time saved. It has no script, and loads nothing.
std::string render_html(const Report& report, const std::vector<StageTimeline>& timelines);

}  // namespace preheat
