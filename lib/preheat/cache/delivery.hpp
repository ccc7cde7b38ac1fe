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

/// Gives the entry of the offer with this index to the sink, or tells it that the entry is not whole.
using OfferReader = std::function<void(size_t index, EntrySink& sink)>;

/// Moves each offered entry to the ranks that want it, and to no others. Each is read once, in the order of the
/// offers, and a rank holds a few megabytes of them at most. Collective; every rank gives the same offers.
///
/// An exception from `read` or `sink` goes into `error`. The one that threw is not called again, and the rank
/// still hands on what passes through it.
void deliver(const Communicator& group, const std::vector<Offer>& offers, const std::vector<bool>& wanted,
             const OfferReader& read, EntrySink& sink, FirstError& error);

/// How often to try, when entries can change or vanish between being offered and being read.
inline constexpr int kDeliveryRounds = 3;

}  // namespace preheat
