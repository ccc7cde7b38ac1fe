#include "preheat/report/markup.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "preheat/report/names.hpp"

namespace preheat {

std::string escaped(const std::string& raw) {
  constexpr std::string_view kReplacement = "\xef\xbf\xbd";
  const std::string text = nlohmann::json::parse(dump_json(raw));  // now valid UTF-8
  std::string result;
  for (std::string_view rest = text; !rest.empty();) {
    const auto letter = static_cast<unsigned char>(rest.front());
    const bool noncharacter = rest.starts_with("\xef\xbf\xbe") || rest.starts_with("\xef\xbf\xbf");
    if (noncharacter || (letter < ' ' && letter != '\n' && letter != '\t')) {
      result += kReplacement;
    } else if (letter == '<' || letter == '>' || letter == '&' || letter == '"') {
      result += fmt::format("&#{};", int{letter});
    } else {
      result += rest.front();
    }
    rest.remove_prefix(noncharacter ? 3 : 1);
  }
  return result;
}

std::string printable(std::string_view raw, std::string_view kept) {
  std::string result;
  while (!raw.empty()) {
    const auto letter = static_cast<unsigned char>(raw.front());
    // U+0080 to U+009F, of which one does the work of ESC [.
    const bool wide_control = letter == 0xc2 && raw.size() > 1 && (static_cast<unsigned char>(raw[1]) & 0xe0) == 0x80;
    const bool control = (letter < ' ' || letter == 0x7f) && kept.find(raw.front()) == std::string_view::npos;
    result += control || wide_control ? '?' : raw.front();
    raw.remove_prefix(wide_control ? 2 : 1);
  }
  return result;
}

}  // namespace preheat
