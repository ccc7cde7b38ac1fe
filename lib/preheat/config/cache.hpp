#pragma once

#include <nlohmann/json_fwd.hpp>

#include <filesystem>

namespace preheat {

class Setting;

/// The `cache` section.
struct CacheConfig {
  std::filesystem::path local;  ///< On each node's own disk, and the same path on all.
};

CacheConfig read_cache(const Setting& section);
void to_json(nlohmann::json& out, const CacheConfig& section);
void from_json(const nlohmann::json& in, CacheConfig& section);

}  // namespace preheat
