#pragma once

#include <optional>
#include <string>

#include "preheat/cache/store/catalogue.hpp"
#include "preheat/config/cache.hpp"
#include "preheat/report/journal.hpp"

namespace preheat {

/// One phase's use of the store, by the one rank that touches it for a fingerprint. What goes wrong becomes a check.
class StoreVisit {
 public:
  /// Fails the phase for a store that is not to be trusted. One that cannot be read only gives a warning, since the
  /// job can still be compiled.
  StoreVisit(const CacheConfig& config, Fingerprint fingerprint, Journal& journal);
  StoreVisit(const StoreVisit&) = delete;
  StoreVisit& operator=(const StoreVisit&) = delete;

  /// Null if the store was refused.
  const Store* store() const { return store_ ? &*store_ : nullptr; }
  /// What the store holds now; nothing if it cannot be read.
  std::vector<Catalogue::Listing> listings();
  /// Only for a listing that this visit gave.
  bool send(const Catalogue::Listing& listing, EntrySink& sink) { return catalogue_->send(listing, sink); }

  /// Merges small packs, and removes what killed jobs left.
  void tidy();
  /// Reports damage and sets it aside, notes that the cache was used, and counts the reads as this phase's.
  void finish(Phase phase);

 private:
  Fingerprint fingerprint_;
  Journal& journal_;
  std::optional<Store> store_;
  std::optional<Catalogue> catalogue_;
  std::string unlisted_;  ///< Why the packs could not be listed.
};

/// Such as "3 entries (12 files, 1.5 MB)".
std::string describe_amount(int64_t entries, int64_t files, int64_t bytes);

}  // namespace preheat
