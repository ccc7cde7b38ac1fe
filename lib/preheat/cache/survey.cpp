#include "preheat/cache/survey.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "preheat/cache/drafts.hpp"
#include "preheat/cache/entry_reader.hpp"
#include "preheat/cache/ledger.hpp"
#include "preheat/cache/listing.hpp"

namespace preheat {
namespace {

bool has_every_file(const Entry& entry, const Entry& earlier) {
  return std::ranges::all_of(earlier.files, [&](const EntryFile& file) {
    const auto found = std::ranges::lower_bound(entry.files, file.path, {}, &EntryFile::path);
    return found != entry.files.end() && found->path == file.path && found->digest == file.digest;
  });
}

Standing judge(LocalEntry& local, const Entry* recorded, EntryReader& reader) {
  const Condition condition = reader.inspect(local.entry, local.place());
  if (condition == Condition::unfinished) return Standing::unfinished;
  if (recorded != nullptr && recorded->digest() == local.entry.digest()) return Standing::vouched;
  const bool altered = recorded != nullptr && !local.rewritable() && !has_every_file(local.entry, *recorded);
  return altered || condition == Condition::broken ? Standing::damaged : Standing::unvouched;
}

}  // namespace

std::string LocalEntry::place() const { return place_of(entry, tool->folder); }

Survey survey_cache(const LocalCache& cache, Scrutiny scrutiny) {
  Ledger ledger(cache);
  EntryReader reader;
  Survey survey;
  for (const ToolCache& tool : cache.tools()) {
    for (Entry& entry : list_entries(tool, tool.folder)) {
      const auto found = ledger.entries().find(entry.name);
      const Entry* recorded = found == ledger.entries().end() ? nullptr : &found->second;
      const bool untouched = recorded != nullptr && recorded->looks_like(entry);
      LocalEntry local{.entry = std::move(entry), .standing = Standing::vouched, .tool = &tool};
      if (untouched && scrutiny == Scrutiny::changes) {
        local.entry = *recorded;
      } else {
        local.standing = judge(local, recorded, reader);
        if (local.standing == Standing::vouched && !untouched) ledger.vouch_for(local.entry);
      }
      std::string name = local.entry.name;
      survey.emplace(std::move(name), std::move(local));
    }
  }
  std::vector<std::string> gone;
  for (const auto& [name, entry] : ledger.entries()) {
    if (!survey.contains(name) && cache.tool_of(name) != nullptr) gone.push_back(name);
  }
  for (const std::string& name : gone) ledger.forget(name);
  ledger.save();
  return survey;
}

void remove_damaged(const LocalCache& cache, const Survey& survey) {
  if (std::ranges::none_of(survey, [](const auto& item) { return item.second.standing == Standing::damaged; })) return;
  Drafts drafts;
  Ledger ledger(cache);
  for (const auto& [name, local] : survey) {
    if (local.standing != Standing::damaged) continue;
    const std::string place = local.place();
    const std::optional<Entry> now = list_entry(name, place);
    if (!now || !now->looks_like(local.entry)) continue;  // another run has mended it
    // A file goes without a draft folder, which a full disk would refuse.
    const int result = now->is_folder() ? std::rename(place.c_str(), (drafts.of(*local.tool) / unique_token()).c_str())
                                        : ::unlink(place.c_str());
    if (result != 0 && errno != ENOENT) throw_errno("remove", place);
    ledger.forget(name);
  }
  ledger.save();
}

}  // namespace preheat
