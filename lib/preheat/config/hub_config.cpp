#include "preheat/config/hub_config.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "preheat/config/error.hpp"
#include "preheat/config/saved_text.hpp"

namespace preheat {
namespace {

const nlohmann::json* member(const nlohmann::json& object, std::string_view key) {
  const size_t dot = key.find('.');
  const auto found = object.find(key.substr(0, dot));
  if (found == object.end() || found->is_null()) return nullptr;
  return dot == std::string_view::npos ? &*found : member(*found, key.substr(dot + 1));
}

}  // namespace

HubConfig::HubConfig(Setting source) : source_(std::move(source)), file_(read_model_file(source_)) {
  const std::string json = as_strict_json(as_plain_text(file_.content));
  if (nests_too_deeply(json)) fail(fmt::format("which is nested more than {} levels deep", kMaxConfigDepth));
  try {
    document_ = nlohmann::json::parse(json);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view message = error.what();
    fail(fmt::format("which is not valid JSON: {:.200}", message.substr(message.find("] ") + 2)));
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

template <class Read>
auto HubConfig::read_as_setting(Names names, std::string_view expected, Read read) const {
  const nlohmann::json* value = find(names);
  using Result = std::optional<std::invoke_result_t<Read, Setting>>;
  if (value == nullptr) return Result();
  try {
    return Result(read(argument_setting("", value->is_string() ? value->get<std::string>() : value->dump())));
  } catch (const UsageError&) {
    reject(names, expected);
  }
}

std::optional<int64_t> HubConfig::integer(Names names, int64_t min, int64_t max) const {
  return read_as_setting(names, fmt::format("a whole number from {} to {}", min, max),
                         [&](const Setting& value) { return value.integer(min, max); });
}

std::optional<double> HubConfig::positive_number(Names names) const {
  return read_as_setting(names, "a number above 0",
                         [](const Setting& value) { return value.number(std::numeric_limits<double>::min()); });
}

std::optional<bool> HubConfig::boolean(Names names) const {
  return read_as_setting(names, "true or false", [](const Setting& value) { return value.boolean(); });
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
