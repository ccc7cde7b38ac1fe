#pragma once

#include <cstdint>
#include <string>

#include "preheat/cache/fingerprint.hpp"
#include "preheat/cache/local_cache.hpp"
#include "preheat/cluster/cluster.hpp"

namespace preheat {

/// What a node received. Only its leader's is filled in, so that sums over ranks count each node once.
struct Receipt {
  int64_t entries = 0;
  int64_t files = 0;
  int64_t bytes = 0;
  std::string error;  ///< What went wrong on this node's own disk; empty if nothing did.
};

/// Gives every node each entry that any node of the same fingerprint has. Collective over the world; only the
/// leaders' fingerprints are read. A disk error is returned rather than thrown, so that all ranks stay in step.
[[nodiscard]] Receipt share_entries(const Cluster& cluster, const LocalCache& cache, const Fingerprint& fingerprint);

}  // namespace preheat
