#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "preheat/cache/entry.hpp"
#include "preheat/cache/first_error.hpp"
#include "preheat/cluster/communicator.hpp"

namespace preheat {

/// An entry that one rank can send.
struct Offer {
  int sender = 0;
  uint64_t size = 0;
};

/// How a rank reads what it offers.
struct Outlet {
  /// Gives the entry of the offer with this index to the sink, or tells it that the entry is not whole.
  std::function<void(size_t index, EntrySink& sink)> read;
  FirstError& error;
};

/// Where a rank puts what it wants.
struct Inlet {
  EntrySink& sink;
  FirstError& error;
};

/// Moves each offered entry to the ranks that want it, and to no others. Each is read once, in the order of the
/// offers, and a rank holds a few megabytes of them at most. Collective; every rank gives the same offers.
///
/// An outlet or inlet that throws has the exception put into its `error`, and is not used again. The rank still hands
/// on what passes through it.
void deliver(const Communicator& group, const std::vector<Offer>& offers, const std::vector<bool>& wanted,
             const Outlet& outlet, const Inlet& inlet);

/// How often to try, when entries can change or vanish between being offered and being read.
inline constexpr int kDeliveryRounds = 3;

}  // namespace preheat
