#pragma once

#include <nlohmann/json_fwd.hpp>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace preheat {

class Setting;

/// The cache of a tool that Preheat knows nothing about.
struct ListedFolder {
  std::string variable;        ///< What points the tool at it.
  std::filesystem::path path;  ///< Empty: a folder inside `cache.local`.
  int entry_depth = 0;         ///< Each folder this far down is kept or sent whole. 0: each file stands alone.
};

/// The `cache` section.
struct CacheConfig {
  std::filesystem::path local;                 ///< On each node's own disk, and the same path on all.
  std::optional<std::filesystem::path> store;  ///< Empty for `store: none`.
  std::vector<ListedFolder> folders;
  bool allow_other_writers = false;  ///< Caches are code, so this trusts whoever can write to them.
};

CacheConfig read_cache(const Setting& section);
void to_json(nlohmann::json& out, const ListedFolder& folder);
void from_json(const nlohmann::json& in, ListedFolder& folder);
void to_json(nlohmann::json& out, const CacheConfig& section);
void from_json(const nlohmann::json& in, CacheConfig& section);

}  // namespace preheat
