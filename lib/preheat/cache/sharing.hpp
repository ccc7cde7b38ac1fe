#pragma once

#include <string>

#include "preheat/cache/fingerprint.hpp"
#include "preheat/cache/local_cache.hpp"
#include "preheat/cluster/cluster.hpp"

namespace preheat {

/// Gives every node each entry that any node of the same fingerprint has. Collective over the world; only the
/// leaders' fingerprints are read. A disk error is returned rather than thrown, so that all ranks stay in step.
/// On a node's leader, returns what went wrong on that node's own disk; empty if nothing did.
[[nodiscard]] std::string share_entries(const Cluster& cluster, const LocalCache& cache,
                                        const Fingerprint& fingerprint);

}  // namespace preheat
