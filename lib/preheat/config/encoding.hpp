#pragma once

// What a section's .cpp file needs to define its to_json and from_json, by which rank 0 sends it to the others.

#include <nlohmann/json.hpp>

#include <filesystem>
#include <optional>

#include "preheat/config/setting.hpp"

// JSON strings must be UTF-8 and paths need not be, so paths travel as their bytes.
template <>
struct nlohmann::adl_serializer<std::filesystem::path> {
  static void to_json(json& out, const std::filesystem::path& path) { out = path.native(); }
  static void from_json(const json& in, std::filesystem::path& path) { path = in.get<std::string>(); }
};

template <>
struct nlohmann::adl_serializer<preheat::Seconds> {
  static void to_json(json& out, preheat::Seconds time) { out = time.count(); }
  static void from_json(const json& in, preheat::Seconds& time) { time = preheat::Seconds(in.get<double>()); }
};

template <class Value>
struct nlohmann::adl_serializer<std::optional<Value>> {
  static void to_json(json& out, const std::optional<Value>& value) { out = value ? json(*value) : json(); }
  static void from_json(const json& in, std::optional<Value>& value) {
    value = in.is_null() ? std::nullopt : std::optional(in.get<Value>());
  }
};

/// Defines both functions. List every field: one that is left out keeps its default on all ranks.
#define PREHEAT_ENCODE(Type, ...)                                                \
  void to_json(nlohmann::json& nlohmann_json_j, const Type& nlohmann_json_t) {   \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(NLOHMANN_JSON_TO, __VA_ARGS__))     \
  }                                                                              \
  void from_json(const nlohmann::json& nlohmann_json_j, Type& nlohmann_json_t) { \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(NLOHMANN_JSON_FROM, __VA_ARGS__))   \
  }
