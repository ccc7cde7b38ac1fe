#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "preheat/config/cache.hpp"
#include "preheat/files/files.hpp"

namespace preheat {

/// One tool's folder on a node, and what the paths in it mean. Paths are relative to the folder.
struct ToolCache {
  enum class Layout { inductor, triton, headers, deep_gemm, unknown };

  enum class Role {
    none,       ///< A lock, a temporary file, or anything else that is not cache content.
    container,  ///< A folder that holds entries.
    entry,      ///< A file or folder that is of use only whole, and from one build.
  };

  std::string name;                    ///< The first part of its entries' names, such as "inductor".
  std::vector<std::string> variables;  ///< What points the tool at `folder`.
  fs::path folder;
  fs::path drafts;  ///< Where work in progress goes: on the file system of `folder`, so that a rename can finish it.
  Layout layout = Layout::unknown;
  int entry_depth = 0;

  /// The role of a path whose parent is a container.
  Role role(std::string_view path, bool is_folder) const;
  /// Whether the tool may change this entry once it is written.
  bool rewrites(std::string_view path) const;
};

/// The caches that Preheat knows, then those that the config lists.
std::vector<ToolCache> tool_caches(const CacheConfig& config);

/// Whether a file or folder with this name is a lock, or is on its way to another name.
bool is_transient(std::string_view name);

}  // namespace preheat
