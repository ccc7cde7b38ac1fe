#pragma once

#include <string>

#include "preheat/cache/fingerprint.hpp"
#include "preheat/cache/local_cache.hpp"
#include "preheat/cluster/cluster.hpp"

namespace preheat {

/// How the sharing went on a node. Only its leader's is filled in.
struct Receipt {
  std::string error;  ///< What went wrong on this node's own disk; empty if nothing did.
};

/// Gives every node each entry that any node of the same fingerprint has. Collective over the world; only the
/// leaders' fingerprints are read. A disk error is returned rather than thrown, so that all ranks stay in step.
[[nodiscard]] Receipt share_entries(const Cluster& cluster, const LocalCache& cache, const Fingerprint& fingerprint);

}  // namespace preheat
