#include "preheat/config/hub_config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace preheat {
namespace {

/// Python writes Infinity and NaN bare, which is not JSON. They become nulls.
std::string without_bare_words(std::string_view text) {
  constexpr std::array<std::string_view, 3> kWords = {"-Infinity", "Infinity", "NaN"};
  std::string result;
  bool quoted = false;
  while (!text.empty()) {
    const auto word = std::ranges::find_if(kWords, [&](auto bare) { return !quoted && text.starts_with(bare); });
    if (word != kWords.end()) {
      result += "null";
      text.remove_prefix(word->size());
      continue;
    }
    if (text[0] == '"') quoted = !quoted;
    const std::string_view piece = text.substr(0, quoted && text[0] == '\\' ? 2 : 1);
    result += piece;
    text.remove_prefix(piece.size());
  }
  return result;
}

const nlohmann::json* member(const nlohmann::json& object, std::string_view key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

}  // namespace

HubConfig::HubConfig(Setting source) : source_(std::move(source)), file_(read_model_file(source_)) {
  try {
    document_ = nlohmann::json::parse(without_bare_words(file_.content));
  } catch (const nlohmann::json::exception& error) {
    fail(fmt::format("which is not valid JSON: {:.200}", error.what()));
  }
  if (!document_.is_object()) fail("which does not hold a JSON object");
}

const nlohmann::json* HubConfig::find(Names names) const {
  for (const nlohmann::json* level : {member(document_, "text_config"), &document_}) {
    if (level == nullptr) continue;
    for (const std::string_view key : names) {
      if (const nlohmann::json* value = member(*level, key)) return value;
    }
  }
  return nullptr;
}

std::optional<int64_t> HubConfig::integer(Names names, int64_t min, int64_t max) const {
  const nlohmann::json* value = find(names);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number_integer() || *value < min || *value > max) {
    reject(names, fmt::format("a whole number from {} to {}", min, max));
  }
  return value->get<int64_t>();
}

std::optional<double> HubConfig::positive_number(Names names) const {
  const nlohmann::json* value = find(names);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number() || *value <= 0) reject(names, "a number above 0");
  return value->get<double>();
}

std::optional<bool> HubConfig::boolean(Names names) const {
  const nlohmann::json* value = find(names);
  if (value == nullptr) return std::nullopt;
  if (!value->is_boolean()) reject(names, "true or false");
  return value->get<bool>();
}

std::optional<std::string> HubConfig::text(Names names) const {
  const nlohmann::json* value = find(names);
  if (value == nullptr) return std::nullopt;
  if (!value->is_string()) reject(names, "a string");
  return value->get<std::string>();
}

void HubConfig::fail(std::string_view problem) const {
  source_.fail(fmt::format("is {}, {}", source_.text(), problem));
}

void HubConfig::reject(Names names, std::string_view expected) const {
  const nlohmann::json* value = find(names);
  const auto spelled = std::ranges::find_if(names, [&](std::string_view key) { return find({key}) == value; });
  fail(fmt::format("whose {} is {:.60}, but must be {}", *spelled,
                   value->is_structured() ? std::string("an ") + value->type_name() : value->dump(), expected));
}

}  // namespace preheat
