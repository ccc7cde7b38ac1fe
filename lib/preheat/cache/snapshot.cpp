#include "preheat/cache/snapshot.hpp"

#include <algorithm>
#include <sstream>

#include "preheat/cache/records.hpp"
#include "preheat/cache/store/record_file.hpp"
#include "preheat/cache/store_phases.hpp"

namespace preheat {
namespace {

/// Stands for the content of an entry of which any build will do.
constexpr Digest kAnyBuild;

std::string key_of(const std::string& word) { return "snapshot " + word; }

std::optional<std::string> load_list(const CacheConfig& config, const Fingerprint& fingerprint,
                                     const std::string& snapshot) {
  std::istringstream words(snapshot);
  for (std::string word; words >> word;) {
    if (word.starts_with(fingerprint.id() + ":")) return get_record(config, key_of(word));
  }
  return std::nullopt;
}

bool holds_all(const RestoreResult& restored, std::string_view list) {
  if (list.size() % (2 * sizeof(Digest)) != 0) return false;
  for (ByteReader in(list); !in.done();) {
    const auto held = restored.verified.find(in.digest());
    const Digest content = in.digest();
    if (held == restored.verified.end() || (content != kAnyBuild && content != held->second)) return false;
  }
  return true;
}

}  // namespace

std::string save_snapshot(const Store& store, const Fingerprint& fingerprint, std::vector<Build> builds) {
  std::ranges::sort(builds, {}, &Build::name);
  ByteWriter list;
  for (const Build& build : builds) {
    list.digest(build.name);
    list.digest(build.rewritable ? build.content : kAnyBuild);
  }
  std::string word = fingerprint.id() + ":" + digest_of(list.bytes).hex();
  if (!read_record(store, key_of(word))) write_record(store, key_of(word), list.bytes);
  return word;
}

bool holds_snapshot(const Config& config, const Cluster& cluster, const Fingerprint& fingerprint,
                    const RestoreResult& restored, const std::string& snapshot) {
  bool holds = true;
  if (cluster.leads_node()) {
    const std::string words = cluster.leaders().broadcast(snapshot, 0);
    const Communicator group = cluster.leaders().split(fingerprint.id());
    const std::optional<std::string> list = group.rank() == 0 ? load_list(config.cache, fingerprint, words) : "";
    holds = holds_all(restored, group.broadcast(list.value_or(""), 0)) && list.has_value();
  }
  return cluster.world().all(holds);
}

}  // namespace preheat
