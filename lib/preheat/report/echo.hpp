#pragma once

#include <string_view>

namespace preheat {

/// Shows a line on standard error at once, as "SOURCE: LINE", without what could steer a terminal.
void echo_line(std::string_view source, std::string_view line);

}  // namespace preheat
