#include "preheat/report/echo.hpp"

#include <fmt/format.h>

#include <cstdio>

#include "preheat/report/markup.hpp"

namespace preheat {

void echo_line(std::string_view source, std::string_view line) {
  std::fputs((printable(fmt::format("{}: {}", source, line)) + '\n').c_str(), stderr);
}

}  // namespace preheat
