#pragma once

#include <cstddef>

#include "preheat/cluster/communicator.hpp"

namespace preheat {

/// What one rank does with the items that it is handed. No call may wait for an item to end.
class Workshop {
 public:
  virtual ~Workshop() = default;

  virtual void start(size_t item) = 0;
  /// Attends to the items that have ended, and returns how many still run.
  virtual size_t tend() = 0;
};

/// Hands each of the items 0 to `count` - 1, in that order, to exactly one rank, as soon as that rank runs fewer than
/// its `slots`. Collective. Returns when no item is left and this rank's own have ended. A rank that is running items
/// counts as working, not as waiting, so a stuck item is blamed on the rank that has it.
void work_through(const Communicator& group, size_t count, size_t slots, Workshop& workshop);

}  // namespace preheat
