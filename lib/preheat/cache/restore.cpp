#include <fmt/format.h>

#include "preheat/cache/delivery.hpp"
#include "preheat/cache/installer.hpp"
#include "preheat/cache/ledger.hpp"
#include "preheat/cache/store_phases.hpp"
#include "preheat/cache/store_visit.hpp"

namespace preheat {
namespace {

constexpr int kReader = 0;

/// A leader's part in the phase.
class Restore {
 public:
  Restore(const CacheConfig& config, Communicator group, const Fingerprint& fingerprint, Journal& journal)
      : cache_(config), group_(std::move(group)), journal_(journal) {
    if (group_.rank() == kReader) visit_.emplace(config, fingerprint, journal);
  }

  RestoreResult run() {
    Scrutiny scrutiny = Scrutiny::every_byte;
    for (int round = 0; round < kDeliveryRounds; ++round) {
      journal_.progress("checking this node's cache");
      error_.attempt([&] { look_over(std::exchange(scrutiny, Scrutiny::changes)); });
      journal_.progress("restoring from the store");
      fetch();
      // Entries go missing when a pack is damaged or trimmed, or when another run on the node installs them first.
      if (group_.all(error_.failed() || missing_.empty())) break;
    }
    if (visit_) visit_->finish(Phase::restore);
    report();
    return error_.failed() ? RestoreResult() : std::move(result_);
  }

 private:
  void look_over(Scrutiny scrutiny) {
    cache_.prepare();
    survey_ = survey_cache(cache_, scrutiny);
    remove_damaged(cache_, survey_);
    result_.verified.clear();
    for (const auto& [name, local] : survey_) {
      if (local.standing == Standing::damaged) damaged_.insert(local.place());
      if (local.standing == Standing::vouched) note_verified(local.entry);
    }
  }

  void note_verified(const Entry& entry) { result_.verified[digest_of(entry.name)] = entry.digest(); }

  /// The reader tells every node what the store holds.
  std::vector<Entry> announce(const std::vector<Catalogue::Listing>& listings) const {
    ByteWriter out;
    for (const Catalogue::Listing& listing : listings) write_entry(out, listing.entry());
    const std::string bytes = group_.broadcast(std::move(out.bytes), kReader);
    std::vector<Entry> entries;
    for (ByteReader in(bytes); !in.done();) entries.push_back(read_entry(in));
    return entries;
  }

  bool needs(const Entry& stored) const {
    if (error_.failed() || !has_place_for(cache_, stored)) return false;
    const auto found = survey_.find(stored.name);
    if (found == survey_.end() || !found->second.usable()) return true;
    const LocalEntry& local = found->second;
    if (local.entry.digest() == stored.digest()) return false;
    // Another build stays if it is known to be sound, since a job may be using it.
    return local.standing != Standing::vouched || (local.rewritable() && stored.modified() > local.entry.modified());
  }

  /// What equals the store's copy is sound, whoever wrote it.
  void vouch_for_matches(const std::vector<Entry>& stored) {
    std::optional<Ledger> ledger;
    for (const Entry& entry : stored) {
      const auto found = survey_.find(entry.name);
      if (found == survey_.end() || found->second.standing != Standing::unvouched) continue;
      if (found->second.entry.digest() != entry.digest()) continue;
      if (!ledger) ledger.emplace(cache_);
      ledger->vouch_for(found->second.entry);
      note_verified(entry);
    }
    if (ledger) ledger->save();
  }

  void fetch() {
    const std::vector<Catalogue::Listing> listings = visit_ ? visit_->listings() : std::vector<Catalogue::Listing>();
    const std::vector<Entry> stored = announce(listings);
    stored_ = std::ssize(stored);
    std::vector<Offer> offers;
    std::vector<bool> wanted;
    missing_.clear();
    for (const Entry& entry : stored) {
      offers.push_back({.sender = kReader, .size = entry.size()});
      wanted.push_back(needs(entry));
      if (wanted.back()) missing_.insert(entry.name);
    }

    Installer installer(cache_);
    const auto read = [&](size_t index, EntrySink& sink) { visit_->send(listings[index], sink); };
    // The reader goes on sending even if its own disk is full.
    FirstError read_error;
    deliver(group_, offers, wanted, {read, read_error}, {installer, error_});
    if (!error_.failed()) error_ = read_error;
    error_.attempt([&] {
      for (const Entry& entry : installer.commit(survey_)) note_received(entry);
      vouch_for_matches(stored);
    });
  }

  void note_received(const Entry& entry) {
    note_verified(entry);
    missing_.erase(entry.name);
    entries_ += 1;
    files_ += std::ssize(entry.files);
    bytes_ += static_cast<int64_t>(entry.size());
    const auto earlier = survey_.find(entry.name);
    if (earlier != survey_.end() && earlier->second.standing == Standing::unvouched) {
      replaced_.insert(earlier->second.place());
    }
  }

  static std::string first_of(const std::set<std::string>& names) {
    return *names.begin() + (names.size() > 1 ? fmt::format(" and {} more", names.size() - 1) : "");
  }

  void report() const {
    journal_.count("restore.entries", entries_);
    journal_.count("restore.files", files_);
    journal_.count("restore.bytes", bytes_);
    journal_.count("restore.repaired", std::ssize(damaged_) + std::ssize(replaced_));
    if (error_.failed()) return journal_.fail("restore", error_.message());
    if (!damaged_.empty()) {
      journal_.warn("damaged cache", first_of(damaged_) + ": damaged, and replaced by the store's copy if it has one");
    }
    if (!replaced_.empty()) journal_.pass("repair", first_of(replaced_) + ": differed from the store's copy; replaced");
    if (!missing_.empty()) {
      journal_.warn("restore", first_of(missing_) + ": not restored; a link or another file may be in the way");
    }
    if (entries_ > 0) return journal_.pass("restore", "received " + describe_amount(entries_, files_, bytes_));
    journal_.pass("restore", stored_ > 0 ? "nothing to receive" : "the store has nothing for this fingerprint");
  }

  const LocalCache cache_;
  const Communicator group_;
  Journal& journal_;
  std::optional<StoreVisit> visit_;
  FirstError error_;
  Survey survey_;
  RestoreResult result_;

  std::set<std::string> missing_;
  std::set<std::string> damaged_;
  std::set<std::string> replaced_;
  int64_t stored_ = 0;
  int64_t entries_ = 0;
  int64_t files_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace

RestoreResult restore_cache(const Config& config, const Cluster& cluster, const Fingerprint& fingerprint,
                            Journal& journal) {
  RestoreResult result;
  if (cluster.leads_node()) {
    result = Restore(config.cache, cluster.leaders().split(fingerprint.id()), fingerprint, journal).run();
  }
  cluster.world().barrier();
  return result;
}

}  // namespace preheat
