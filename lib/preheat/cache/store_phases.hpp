#pragma once

// The restore and publish phases. Each function is collective over the world and needs `cache.store` to be set. Only
// the leaders' fingerprints are read. Trouble with a disk or the store becomes a check on the rank that met it, and
// only MPI's errors are thrown.

#include <map>
#include <string>

#include "preheat/cache/digest.hpp"
#include "preheat/cache/fingerprint.hpp"
#include "preheat/cluster/cluster.hpp"
#include "preheat/config/config.hpp"
#include "preheat/report/journal.hpp"

namespace preheat {

struct RestoreResult {
  /// On a leader: the digest of each entry that the node holds and whose every byte was checked, by that of its name.
  std::map<Digest, Digest> verified;
};

/// Prepares each node's cache, repairs it, and adds what it lacks from the store.
RestoreResult restore_cache(const Config& config, const Cluster& cluster, const Fingerprint& fingerprint,
                            Journal& journal);

struct PublishResult {
  /// Names all the entries that the nodes held, by fingerprint. It is the same on every rank, and empty if any of
  /// them could not be stored.
  std::string snapshot;
};

/// Adds to the store what any node has and it lacks.
PublishResult publish_cache(const Config& config, const Cluster& cluster, const Fingerprint& fingerprint,
                            Journal& journal);

/// Whether every node holds all that the snapshot names for its fingerprint. Only rank 0's `snapshot` is read, and
/// every rank gets the same answer. It is no for a snapshot that is empty, trimmed, or lacks a node's fingerprint.
bool holds_snapshot(const Config& config, const Cluster& cluster, const Fingerprint& fingerprint,
                    const RestoreResult& restored, const std::string& snapshot);

}  // namespace preheat
