#include "preheat/cache/store_visit.hpp"

#include <fmt/format.h>

#include "preheat/cache/first_error.hpp"
#include "preheat/cache/trust.hpp"
#include "preheat/report/folding.hpp"

namespace preheat {

StoreVisit::StoreVisit(const CacheConfig& config, Fingerprint fingerprint, Journal& journal)
    : fingerprint_(std::move(fingerprint)), journal_(journal) {
  try {
    store_.emplace(config.store.value(), config.allow_other_writers);
    catalogue_.emplace(*store_, fingerprint_.id());
  } catch (const UntrustedFolder& error) {
    store_.reset();
    journal_.fail("store", error.what(), Fault::usage);
  } catch (const std::system_error& error) {
    unlisted_ = error.what();
  }
}

std::vector<Catalogue::Listing> StoreVisit::listings() {
  if (!catalogue_) return {};
  if (FirstError error; !error.attempt([&] { catalogue_->refresh(); })) unlisted_ = error.message();
  return catalogue_->listings();
}

void StoreVisit::tidy() {
  if (!catalogue_) return;
  FirstError error;
  error.attempt([&] {
    store_->sweep();
    catalogue_->refresh();
    catalogue_->compact();
  });
  if (error.failed()) journal_.warn("store upkeep", "could not merge small packs: " + error.message());
}

void StoreVisit::finish(Phase phase) {
  if (!unlisted_.empty()) journal_.warn("store", unlisted_);
  if (!catalogue_) return;
  const std::string section(name(phase));
  journal_.count(section + ".store_files_read", catalogue_->packs_opened());
  journal_.count(section + ".store_bytes_read", catalogue_->bytes_read());
  journal_.count(section + ".damaged_packs", std::ssize(catalogue_->damage()));

  const bool writable = store_->writable();
  FirstError repair;
  if (writable && !catalogue_->damage().empty()) repair.attempt([&] { catalogue_->repair(); });
  const std::string outcome = !writable         ? "it stays, since the store is read-only"
                              : repair.failed() ? "it could not be repaired: " + repair.message()
                                                : "it was set aside, and what was lost will be built again";
  for (const auto& [pack, problem] : catalogue_->damage()) {
    journal_.warn("damaged store", fmt::format("{} is damaged ({}); {}", pack.string(), problem, outcome));
  }
  for (const auto& [pack, problem] : catalogue_->unreadable()) journal_.warn("store", problem);
  // A label that cannot be written loses nothing but the cache's place in the order of trimming.
  FirstError().attempt([&] {
    if (writable && !store_->packs(fingerprint_.id()).empty()) store_->mark_used(fingerprint_);
  });
}

std::string describe_amount(int64_t entries, int64_t files, int64_t bytes) {
  return fmt::format("{} {} ({}, {:.1f} MB)", entries, entries == 1 ? "entry" : "entries", counted(files, "file"),
                     static_cast<double>(bytes) / 1e6);
}

}  // namespace preheat
