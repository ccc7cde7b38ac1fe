#pragma once

// Files as editors, web pages and Python leave them. Every line keeps its number.

#include <optional>
#include <string>
#include <string_view>

namespace preheat {

constexpr int kMaxConfigDepth = 32;

struct TextMistake {
  int line = 0;
  std::string cause;
};

/// Without comments and trailing commas, and with Python's bare NaN and Infinity in quotes.
std::string as_strict_json(std::string_view text);
/// Of strict JSON.
bool nests_too_deeply(std::string_view json);

/// With a line feed for each carriage return that stands alone, which yaml-cpp does not take for the end of a line.
std::string with_line_feeds(std::string_view text);
/// A no-break space where YAML needs a plain one. It could parse, and mean something else than it seems to.
std::optional<TextMistake> find_no_break_space(std::string_view yaml);
/// For text that does not parse: a cause that yaml-cpp's own message would not mention.
std::optional<TextMistake> find_hidden_cause(std::string_view yaml);

}  // namespace preheat
