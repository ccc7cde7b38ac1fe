#pragma once

#include "preheat/cluster/communicator.hpp"

namespace preheat {

/// Collective over the node. This rank's cores, divided among the ranks that may run on any of them; at least 1.
int thread_share(const Communicator& node);

}  // namespace preheat
