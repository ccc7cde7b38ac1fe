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

/// UTF-8 with no byte-order mark, and with a line feed for each carriage return that stands alone. The functions below
/// take that.
std::string as_plain_text(std::string_view bytes);

/// Without comments, trailing commas and the escaped surrogate pairs that YAML lacks, and with Python's bare NaN and
/// Infinity in quotes.
std::string as_strict_json(std::string_view text);
/// Of strict JSON.
bool nests_too_deeply(std::string_view json);

/// A no-break space where YAML needs a plain one. It could parse, and mean something else than it seems to.
std::optional<TextMistake> find_no_break_space(std::string_view yaml);
/// For text that does not parse: a cause that yaml-cpp's own message would not mention.
std::optional<TextMistake> find_hidden_cause(std::string_view yaml);

}  // namespace preheat
