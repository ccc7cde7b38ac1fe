#include "preheat/cache/store/upkeep.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <tuple>

#include "preheat/cache/store/catalogue.hpp"
#include "preheat/cache/store/record_file.hpp"
#include "preheat/report/rank_record.hpp"

namespace preheat {
namespace {

uint64_t size_of(const std::vector<StoredFile>& files) {
  uint64_t total = 0;
  for (const StoredFile& file : files) total += file.size;
  return total;
}

double latest_time(const std::vector<StoredFile>& files) {
  return files.empty() ? 0 : std::ranges::max(files, {}, &StoredFile::modified).modified;
}

uint64_t size_of(const Store& store) {
  uint64_t total = 0;
  for (const fs::path& folder : {store.records(), store.incoming(), store.damaged()}) {
    total += size_of(stored_files(folder));
  }
  for (const std::string& id : store.cache_ids()) total += size_of(stored_files(store.caches() / id));
  return total;
}

/// Nothing if the file has gone; other errors are thrown.
Descriptor open_if_there(const fs::path& path) {
  Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && errno != ENOENT && errno != ESTALE) throw_errno("read", path);
  return file;
}

CacheSummary summarize_cache(const Store& store, const std::string& id) {
  const std::vector<StoredFile> files = stored_files(store.caches() / id);
  CacheSummary summary{.id = id, .stored_bytes = size_of(files), .last_used = latest_time(files)};
  if (const auto label = try_read_file(store.label(id)); label && Fingerprint::id_of(*label) == id) {
    summary.fingerprint = Fingerprint::parse(*label);
  }
  Catalogue catalogue(store, id);
  summary.packs = catalogue.packs_opened();
  for (const Catalogue::Listing& listing : catalogue.listings()) {
    const Entry& entry = listing.entry();
    summary.entries[entry.name.substr(0, entry.name.find('/'))] += 1;
    summary.files += std::ssize(entry.files);
    summary.bytes += entry.size();
  }
  return summary;
}

void verify_cache(const Store& store, const std::string& id, bool repair, Verification& found) {
  Catalogue catalogue(store, id);
  catalogue.read_everything();
  found.packs += catalogue.packs_opened();
  found.entries += std::ssize(catalogue.listings());
  found.damage.insert(catalogue.damage().begin(), catalogue.damage().end());
  found.unreadable.insert(catalogue.unreadable().begin(), catalogue.unreadable().end());
  if (repair) catalogue.repair();

  const Descriptor opened = open_if_there(store.label(id));
  if (const auto label = try_read_file(store.label(id)); label && Fingerprint::id_of(*label) != id) {
    found.damage.emplace(store.label(id), "it is not the fingerprint that its folder is named for");
    if (repair) store.set_aside(store.label(id), opened);
  }
}

void verify_record(const Store& store, const fs::path& path, bool repair, Verification& found) {
  Descriptor file;
  try {
    file = open_if_there(path);
    if (!file) return;
    record_value(path, file);
    found.records += 1;
  } catch (const DamagedData& error) {
    found.damage.emplace(path, error.what());
    if (repair) store.set_aside(path, file);
  } catch (const std::system_error& error) {
    if (error.code().value() != ESTALE) found.unreadable.emplace(path, error.what());
  }
}

/// Returns whether it was this call that removed the file.
bool remove_stored(const StoredFile& file, Trimmed& trimmed) {
  if (::unlink(file.path.c_str()) != 0) {
    if (errno != ENOENT && errno != ESTALE) throw_errno("remove", file.path);
    return false;
  }
  trimmed.freed_bytes += file.size;
  return true;
}

struct Candidate {
  double last_used = 0;
  bool is_label = false;  ///< A cache's label goes after all its packs.
  StoredFile file;
};

/// In the order in which they are to go.
std::vector<Candidate> trim_candidates(const Store& store) {
  std::vector<Candidate> candidates;
  for (const std::string& id : store.cache_ids()) {
    const std::vector<StoredFile> files = stored_files(store.caches() / id);
    const double last_used = latest_time(files);
    for (const StoredFile& file : files) {
      const bool is_label = file.path == store.label(id);
      if (is_label || file.path.extension() == ".pack") candidates.push_back({last_used, is_label, file});
    }
  }
  for (const StoredFile& file : stored_files(store.records())) candidates.push_back({file.modified, false, file});
  std::ranges::sort(candidates, {}, [](const Candidate& candidate) {
    return std::tuple(candidate.last_used, candidate.is_label, candidate.file.modified);
  });
  return candidates;
}

}  // namespace

StoreSummary summarize_store(const Store& store) {
  StoreSummary summary{.records = std::ssize(stored_files(store.records())),
                       .set_aside = std::ssize(stored_files(store.damaged())),
                       .stored_bytes = size_of(store)};
  for (const std::string& id : store.cache_ids()) {
    CacheSummary cache = summarize_cache(store, id);
    if (cache.packs > 0) summary.caches.push_back(std::move(cache));
  }
  std::ranges::sort(summary.caches, std::greater(), &CacheSummary::last_used);
  return summary;
}

Verification verify_store(const Store& store, bool repair) {
  Verification found;
  for (const std::string& id : store.cache_ids()) verify_cache(store, id, repair, found);
  for (const StoredFile& record : stored_files(store.records())) verify_record(store, record.path, repair, found);
  return found;
}

Trimmed trim_store(const Store& store, const TrimLimits& limits) {
  Trimmed trimmed{.freed_bytes = store.sweep()};
  for (const StoredFile& file : stored_files(store.damaged())) remove_stored(file, trimmed);

  const std::vector<Candidate> candidates = trim_candidates(store);
  uint64_t size = 0;
  for (const Candidate& candidate : candidates) size += candidate.file.size;
  const double now = wall_time();
  for (const Candidate& candidate : candidates) {
    const bool too_old = limits.older_than && now - candidate.last_used > limits.older_than->count();
    if (!too_old && size <= limits.max_size.value_or(size)) break;
    size -= candidate.file.size;
    if (!remove_stored(candidate.file, trimmed) || candidate.is_label) continue;
    (candidate.file.path.parent_path() == store.records() ? trimmed.records : trimmed.packs) += 1;
  }
  for (const std::string& id : store.cache_ids()) {
    if (!store.packs(id).empty()) continue;
    if (const std::optional<StoredFile> label = stored_file(store.label(id))) remove_stored(*label, trimmed);
    ::rmdir((store.caches() / id).c_str());  // fails, as it should, if a pack has just come
  }
  trimmed.stored_bytes = size_of(store);
  return trimmed;
}

}  // namespace preheat
