#include "preheat/config/cache.hpp"

#include <fmt/format.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>

#include "preheat/config/encoding.hpp"
#include "preheat/files/files.hpp"

namespace preheat {
namespace {

constexpr std::array<std::string_view, 6> kBuiltInVariables = {"TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR",
                                                               "DG_JIT_CACHE_DIR",        "SGLANG_DG_CACHE_DIR",
                                                               "CUDA_CACHE_PATH",         "TMPDIR"};

bool overlap(const fs::path& one, const fs::path& other) { return is_within(one, other) || is_within(other, one); }

bool is_variable_name(const std::string& word) {
  const auto allowed = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  return !word.empty() && std::isdigit(static_cast<unsigned char>(word[0])) == 0 && std::ranges::all_of(word, allowed);
}

/// Nothing for a user with no home, as in some containers.
std::optional<fs::path> default_store() {
  const char* home = std::getenv("HOME");
  if (home == nullptr || *home == '\0') {
    const passwd* user = ::getpwuid(::geteuid());
    if (user == nullptr) return std::nullopt;
    home = user->pw_dir;
  }
  return (fs::absolute(home) / ".cache/preheat").lexically_normal();
}

/// An item of `[VARIABLE]`, or a member of `{VARIABLE: PATH}` or `{VARIABLE: {path: PATH, entry_depth: N}}`.
ListedFolder read_folder(const Setting& item, bool is_member) {
  if (!is_member) return {.variable = item.text()};
  ListedFolder folder{.variable = item.key};
  const Setting* path = item.kind == Setting::Kind::null ? nullptr : &item;
  if (item.kind == Setting::Kind::map) {
    item.allow_keys({"path", "entry_depth"});
    path = item.find("path");
    if (const Setting* depth = item.find("entry_depth")) folder.entry_depth = static_cast<int>(depth->integer(0, 32));
  }
  if (path != nullptr && !path->is("auto")) folder.path = path->file_path();
  return folder;
}

void add_folder(CacheConfig& config, const Setting& item, ListedFolder folder) {
  if (!is_variable_name(folder.variable)) {
    item.fail(fmt::format("names '{}', but must name the variable that points at a cache, such as VLLM_CACHE_ROOT",
                          folder.variable));
  }
  if (std::ranges::count(kBuiltInVariables, folder.variable) > 0) {
    item.fail(fmt::format("names {}, which Preheat always sets; to move it, set cache.local", folder.variable));
  }
  std::vector<fs::path> taken = {config.local, config.store.value_or("")};
  for (const ListedFolder& other : config.folders) {
    if (other.variable == folder.variable) item.fail(fmt::format("names {} twice", folder.variable));
    taken.push_back(other.path);
  }
  for (const fs::path& other : taken) {
    if (!folder.path.empty() && !other.empty() && overlap(folder.path, other)) {
      item.fail(fmt::format("overlaps {}; give it a folder of its own, or write auto", other.string()));
    }
  }
  config.folders.push_back(std::move(folder));
}

}  // namespace

CacheConfig read_cache(const Setting& section) {
  section.allow_keys({"local", "store", "folders", "allow_other_writers"});
  const Setting* local = section.find("local");
  const bool own_local = local != nullptr && !local->is("auto");
  CacheConfig config{.local = (own_local ? *local : argument_setting("cache.local", "/tmp/preheat-$UID")).file_path()};
  if (const Setting* store = section.find("store");
      store == nullptr || store->is("auto") || store->as_switch() == true) {
    config.store = default_store();
  } else if (!store->is("none") && !store->as_switch()) {
    config.store = store->file_path();
  }
  if (config.store == config.local) section.fail("has the same folder for local and store; give each its own");
  if (const Setting* folders = section.find("folders")) {
    const bool is_map = folders->kind == Setting::Kind::map;
    for (const Setting& item : is_map ? std::span(folders->children) : folders->items()) {
      add_folder(config, item, read_folder(item, is_map));
    }
  }
  if (const Setting* allow = section.find("allow_other_writers")) config.allow_other_writers = allow->boolean();
  return config;
}

PREHEAT_ENCODE(ListedFolder, variable, path, entry_depth)
PREHEAT_ENCODE(CacheConfig, local, store, folders, allow_other_writers)

}  // namespace preheat
