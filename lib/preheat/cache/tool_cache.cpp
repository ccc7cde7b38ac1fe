#include "preheat/cache/tool_cache.hpp"

#include <algorithm>
#include <array>

namespace preheat {
namespace {

constexpr std::string_view kOwnFolder = ".preheat";

std::string_view first_part(std::string_view path) { return path.substr(0, path.find('/')); }
std::string_view last_part(std::string_view path) { return path.substr(path.rfind('/') + 1); }

}  // namespace

bool is_transient(std::string_view name) {
  constexpr std::array<std::string_view, 5> kNames = {"lock", "locks", "LOCK", "__pycache__", kOwnFolder};
  constexpr std::array<std::string_view, 5> kEndings = {".lock", ".tmp", ".part", ".incomplete", ".ninja_lock"};
  constexpr std::array<std::string_view, 3> kBeginnings = {"tmp.", ".tmp", ".nfs"};
  return std::ranges::find(kNames, name) != kNames.end() ||
         std::ranges::any_of(kEndings, [&](std::string_view ending) { return name.ends_with(ending); }) ||
         std::ranges::any_of(kBeginnings, [&](std::string_view beginning) { return name.starts_with(beginning); });
}

ToolCache::Role ToolCache::role(std::string_view path, bool is_folder) const {
  const std::string_view leaf = last_part(path);
  if (is_transient(leaf)) return Role::none;
  const auto depth = std::ranges::count(path, '/') + 1;
  switch (layout) {
    case Layout::inductor:
      // What Python's tempfile makes here is scratch. A graph's folder holds a file for each set of guards, and those
      // of different nodes add up, so every file is an entry of its own.
      if (depth == 1 && leaf.starts_with("tmp")) return Role::none;
      break;
    case Layout::headers:
      if (depth == 1) return is_folder && leaf.starts_with("torchinductor_") ? Role::container : Role::none;
      if (depth == 2) return is_folder && leaf == "precompiled_headers" ? Role::container : Role::none;
      break;
    case Layout::deep_gemm:
      if (path == "tmp") return Role::none;
      break;
    case Layout::triton:
    case Layout::unknown:
      break;
  }
  return is_folder && depth != entry_depth ? Role::container : Role::entry;
}

bool ToolCache::rewrites(std::string_view path) const {
  if (layout != Layout::inductor) return layout == Layout::unknown;
  // Code lies in folders named by two letters of its key. Tuning results and profiles are updated as a job learns.
  const std::string_view top = first_part(path);
  const bool keyed = top.size() == 2 || top == "fxgraph" || top == "aotautograd";
  return !keyed || path.ends_with(".best_config");
}

std::vector<ToolCache> tool_caches(const CacheConfig& config) {
  using Layout = ToolCache::Layout;
  const fs::path& root = config.local;
  const fs::path drafts = root / "drafts";
  std::vector<ToolCache> caches = {
      {"inductor", {"TORCHINDUCTOR_CACHE_DIR"}, root / "inductor", drafts, Layout::inductor},
      {"triton", {"TRITON_CACHE_DIR"}, root / "triton", drafts, Layout::triton, 1},
      {"tmp", {"TMPDIR"}, root / "tmp", drafts, Layout::headers},
      {"deep_gemm", {"DG_JIT_CACHE_DIR", "SGLANG_DG_CACHE_DIR"}, root / "deep_gemm", drafts, Layout::deep_gemm, 2},
      {"cuda", {"CUDA_CACHE_PATH"}, root / "cuda", drafts},
  };
  for (const ListedFolder& listed : config.folders) {
    const bool inside = listed.path.empty();
    caches.push_back({.name = "$" + listed.variable,
                      .variables = {listed.variable},
                      .folder = inside ? root / "listed" / listed.variable : listed.path,
                      .drafts = inside ? drafts : listed.path / kOwnFolder,
                      .entry_depth = listed.entry_depth});
  }
  return caches;
}

}  // namespace preheat
