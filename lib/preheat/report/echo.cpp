#include "preheat/report/echo.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cstdio>

namespace preheat {

void echo_line(std::string_view source, std::string_view line) {
  std::string text = fmt::format("{}: {}", source, line);
  std::ranges::replace_if(text, [](unsigned char letter) { return std::iscntrl(letter) != 0 && letter != '\t'; }, '?');
  std::fputs((text + '\n').c_str(), stderr);
}

}  // namespace preheat
