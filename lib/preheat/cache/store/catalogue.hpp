#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "preheat/cache/store/pack.hpp"
#include "preheat/cache/store/store.hpp"

namespace preheat {

/// What a store holds for one fingerprint. A pack that is damaged or unreadable is noted, never thrown for.
class Catalogue {
 public:
  struct Listing {
    Pack* pack = nullptr;
    const PackIndex::Item* item = nullptr;

    const Entry& entry() const { return item->entry; }
  };

  /// Reads the index of every pack. The store must outlive the catalogue.
  Catalogue(const Store& store, std::string id);

  /// Takes in the packs that have come since.
  void refresh();

  /// The newest build of each entry that is not known to be lost, in the order in which they are quickest to read.
  std::vector<Listing> listings();
  /// Gives the entry to the sink. Returns false if it turns out to be lost.
  bool send(const Listing& listing, EntrySink& sink);
  /// Reads every byte of every pack.
  void read_everything();

  /// What is wrong with each damaged pack that has been found, and each that could not be read.
  const std::map<fs::path, std::string>& damage() const { return damage_; }
  const std::map<fs::path, std::string>& unreadable() const { return unreadable_; }
  int64_t packs_opened() const { return std::ssize(packs_); }
  int64_t bytes_read() const;

  /// Sets the damaged packs aside, and puts their sound entries into a new one.
  void repair();
  /// Merges small packs once there are many, and drops superseded builds once they waste space.
  void compact();

 private:
  template <class Read>
  bool try_to_read(const fs::path& pack, Read&& read);
  bool pour(const Listing& listing, const std::function<void(std::string_view)>& take);

  const Store& store_;
  std::string id_;
  std::map<fs::path, Pack> packs_;
  std::map<fs::path, std::string> damage_;
  std::map<fs::path, std::string> unreadable_;
  std::set<const PackIndex::Item*> lost_;
  BlockBuffer buffer_;
};

}  // namespace preheat
