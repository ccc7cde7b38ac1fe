#include "preheat/config/saved_text.hpp"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>

namespace preheat {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kNoBreakSpace = "\xC2\xA0";

/// The bytes as they are if they are not valid, for the parser to refuse.
std::string from_utf16(std::string_view bytes) {
  const size_t high = bytes[0] == '\xFF' ? 1 : 0;
  std::u16string units;
  for (size_t i = 0; i + 1 < bytes.size(); i += 2) {
    units +=
        static_cast<char16_t>(static_cast<uint8_t>(bytes[i + high]) << 8 | static_cast<uint8_t>(bytes[i + 1 - high]));
  }
  try {
    return std::filesystem::path(units).string();  // the standard's only conversion that is not deprecated
  } catch (const std::filesystem::filesystem_error&) {
    return std::string(bytes);
  }
}

std::string without_surrogates(std::string_view json_string) {
  if (json_string.find("\\ud") == std::string_view::npos && json_string.find("\\uD") == std::string_view::npos)
    return std::string(json_string);
  const auto value = nlohmann::json::parse(json_string, nullptr, false);
  return value.is_discarded() ? std::string(json_string) : value.dump();
}

/// The length of the JSON string that the text starts with.
size_t string_length(std::string_view text) {
  size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return std::min(end + 1, text.size());
}

/// 0 if the text starts with no comment, or with one that is never closed.
size_t comment_length(std::string_view text) {
  if (text.starts_with("//")) return std::min(text.find_first_of("\r\n"), text.size());
  const size_t close = text.starts_with("/*") ? text.find("*/", 2) : std::string_view::npos;
  return close == std::string_view::npos ? 0 : close + 2;
}

size_t bare_word_length(std::string_view text) {
  constexpr std::array<std::string_view, 3> kWords = {"-Infinity", "Infinity", "NaN"};
  const auto word = std::ranges::find_if(kWords, [&](std::string_view bare) { return text.starts_with(bare); });
  return word == kWords.end() ? 0 : word->size();
}

/// `cause_in` gives an empty string for a line that is in order.
template <class Check>
std::optional<TextMistake> first_mistake(std::string_view text, Check cause_in) {
  for (int line = 1; !text.empty(); ++line) {
    const size_t end = std::min(text.find('\n'), text.size() - 1) + 1;
    if (std::string cause = cause_in(text.substr(0, end)); !cause.empty()) return TextMistake{line, std::move(cause)};
    text.remove_prefix(end);
  }
  return std::nullopt;
}

}  // namespace

std::string as_plain_text(std::string_view bytes) {
  std::string text =
      bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF") ? from_utf16(bytes) : std::string(bytes);
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  for (size_t i = 0; (i = text.find('\r', i)) != std::string::npos; ++i) {
    if (text[i + 1] != '\n') text[i] = '\n';
  }
  return text;
}

std::string as_strict_json(std::string_view text) {
  std::string json;
  json.reserve(text.size());
  while (!text.empty()) {
    size_t used = 0;
    if (text[0] == '"') {
      used = string_length(text);
      json += without_surrogates(text.substr(0, used));
    } else if (used = comment_length(text); used > 0) {
      json.append(1, ' ').append(std::ranges::count(text.substr(0, used), '\n'), '\n');
    } else if (used = bare_word_length(text); used > 0) {
      json.append(1, '"').append(text.substr(0, used)).append(1, '"');
    } else {
      if (text[0] == '}' || text[0] == ']') {
        const size_t last = json.find_last_not_of(" \t\r\n");
        if (last != std::string::npos && json[last] == ',') json[last] = ' ';
      }
      // The parser refuses a comment that is never closed, and searching the rest for each further one takes too long.
      used =
          text.starts_with("/*") ? text.size() : std::clamp<size_t>(text.find_first_of("\"/-IN]}", 1), 1, text.size());
      json += text.substr(0, used);
    }
    text.remove_prefix(used);
  }
  return json;
}

bool nests_too_deeply(std::string_view json) {
  for (int depth = 0; !json.empty(); json.remove_prefix(json[0] == '"' ? string_length(json) : 1)) {
    if ((json[0] == '{' || json[0] == '[') && ++depth > kMaxConfigDepth) return true;
    if (json[0] == '}' || json[0] == ']') --depth;
  }
  return false;
}

std::optional<TextMistake> find_no_break_space(std::string_view yaml) {
  return first_mistake(yaml, [](std::string_view line) {
    line = line.substr(0, line.find_first_of("\"'#"));
    const size_t place = line.find(kNoBreakSpace);
    const bool separates = place == 0 || (place != std::string_view::npos &&
                                          std::string_view(" :,-").find(line[place - 1]) != std::string_view::npos);
    return separates ? "this line has a no-break space, as text from a web page can; type a plain space" : "";
  });
}

std::optional<TextMistake> find_hidden_cause(std::string_view yaml) {
  return first_mistake(yaml, [](std::string_view line) {
    line.remove_prefix(std::min(line.find_first_not_of(' '), line.size()));
    if (line.starts_with("```")) return "this line is a Markdown fence; remove it, and the one that closes it";
    return line.starts_with('\t') ? "this line is indented with a tab; YAML needs spaces" : "";
  });
}

}  // namespace preheat
