#include "preheat/cache/triton_groups.hpp"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "preheat/files/files.hpp"
#include "preheat/report/names.hpp"

namespace preheat {
namespace {

bool is_group(const EntryFile& file) { return file.path.starts_with("__grp__"); }

/// Returns whether any path had to change.
bool point_at(nlohmann::json& group, const fs::path& folder) {
  if (!group.is_object() || !group.contains("child_paths")) return false;
  bool changed = false;
  for (nlohmann::json& child : group["child_paths"]) {
    const fs::path path = child.is_string() ? child.get<std::string>() : "";
    if (!path.is_absolute() || path.parent_path() == folder) continue;
    child = (folder / path.filename()).string();
    changed = true;
  }
  return changed;
}

}  // namespace

bool lacks_triton_group(const Entry& entry) {
  // Launchers, tuning results and the bare cubins that Inductor puts back have folders with no group.
  const auto is_first_stage = [](const EntryFile& file) {
    return file.path.ends_with(".ttir") || file.path.ends_with(".source");
  };
  return entry.name.starts_with("triton/") && std::ranges::any_of(entry.files, is_first_stage) &&
         std::ranges::none_of(entry.files, is_group);
}

void relocate_triton_groups(Entry& entry, const std::string& place, const std::string& destination) {
  for (EntryFile& file : entry.files) {
    if (!is_group(file)) continue;
    const fs::path path = file.under(place);
    nlohmann::json group = nlohmann::json::parse(read_file(path), nullptr, false);
    if (!point_at(group, destination)) continue;
    const std::string text = dump_json(group);
    const fs::file_time_type modified = fs::last_write_time(path);
    replace_file(path, text, static_cast<unsigned>(fs::status(path).permissions()));
    fs::last_write_time(path, modified);
    file.size = text.size();
    file.digest = digest_of(text);
  }
}

}  // namespace preheat
