#include "preheat/config/hub_config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "preheat/files/files.hpp"

namespace preheat {
namespace {

constexpr size_t kMaxBytes = 32 << 20;

bool is_file(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_regular_file(path, unreadable);
}

/// The folder that huggingface_hub downloads into.
fs::path hub_cache() {
  constexpr std::pair<const char*, const char*> kPlaces[] = {{"HF_HUB_CACHE", ""},
                                                             {"HUGGINGFACE_HUB_CACHE", ""},
                                                             {"HF_HOME", "/hub"},
                                                             {"XDG_CACHE_HOME", "/huggingface/hub"},
                                                             {"HOME", "/.cache/huggingface/hub"}};
  for (const auto& [variable, rest] : kPlaces) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return std::string(value) + rest;
  }
  return ".cache/huggingface/hub";
}

bool is_hub_id(std::string_view id) {
  const auto allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.' || letter == '/';
  };
  return !id.empty() && std::isalnum(static_cast<unsigned char>(id.front())) != 0 && std::ranges::all_of(id, allowed) &&
         std::ranges::count(id, '/') <= 1 && !id.ends_with(".json") && !id.ends_with('/');
}

fs::path cached_config(std::string id, std::string revision) {
  if (const size_t slash = id.find('/'); slash != std::string::npos) id.replace(slash, 1, "--");
  const fs::path repository = hub_cache() / ("models--" + id);
  if (const fs::path ref = repository / "refs" / revision; is_file(ref)) {
    revision = read_file(ref, 256);
    revision.erase(revision.find_last_not_of(" \r\n") + 1);
  }
  return repository / "snapshots" / revision / "config.json";
}

fs::path locate(const Setting& source) {
  fs::path path = source.file_path();
  if (is_file(path)) return path;
  if (is_file(path / "config.json")) return path / "config.json";
  const std::string& written = source.text();
  const size_t at = written.find('@');
  const std::string id = written.substr(0, at);
  if (!is_hub_id(id)) {
    source.fail(
        fmt::format("is {}, but {} is neither a file nor a folder that holds config.json", written, path.string()));
  }
  const std::string revision = at == std::string::npos ? "main" : written.substr(at + 1);
  if (fs::path cached = cached_config(id, revision); is_file(cached)) return cached;
  source.fail(
      fmt::format("is {}, which is neither a file nor a model in the Hugging Face cache at {}; run "
                  "`hf download {} config.json{}`, or give the file's path",
                  written, hub_cache().string(), id, at == std::string::npos ? "" : " --revision " + revision));
}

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

HubConfig::HubConfig(Setting source) : source_(std::move(source)) {
  try {
    const std::string bytes = read_file(locate(source_), kMaxBytes + 1);
    if (bytes.size() > kMaxBytes) fail(fmt::format("which is over {} MiB, so it is no config.json", kMaxBytes >> 20));
    document_ = nlohmann::json::parse(without_bare_words(bytes));
  } catch (const std::system_error& error) {
    fail(fmt::format("but {}", error.what()));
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
