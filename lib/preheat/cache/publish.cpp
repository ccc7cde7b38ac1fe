#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "preheat/cache/snapshot.hpp"
#include "preheat/cache/store/pack_writer.hpp"
#include "preheat/cache/store_phases.hpp"
#include "preheat/cache/store_visit.hpp"

namespace preheat {
namespace {

constexpr int kWriter = 0;

/// The part of the rank that writes to the store for a fingerprint.
class Publisher {
 public:
  Publisher(const CacheConfig& config, const Fingerprint& fingerprint, Journal& journal)
      : fingerprint_(fingerprint), journal_(journal), visit_(config, fingerprint, journal) {
    if (visit_.store() == nullptr) return;
    error_.attempt([&] {
      if (visit_.store()->create()) writer_.emplace(*visit_.store(), fingerprint.id());
    });
  }

  /// Null if nothing can be written.
  EntrySink* sink() { return writer_ && !error_.failed() ? &*writer_ : nullptr; }
  FirstError& error() { return error_; }

  /// Which of the builds the store lacks.
  std::vector<bool> choose(const std::vector<Build>& builds) {
    std::map<Digest, const Entry*> stored;
    for (const Catalogue::Listing& listing : visit_.listings()) {
      stored.emplace(digest_of(listing.entry().name), &listing.entry());
    }
    std::vector<bool> chosen;
    for (const Build& build : builds) {
      const auto found = stored.find(build.name);
      chosen.push_back(found == stored.end() || build.supersedes(found->second->digest(), found->second->modified()));
    }
    chosen_ = std::ranges::count(chosen, true);
    return chosen;
  }

  void commit() {
    if (writer_) error_.attempt([&] { writer_->finish(); });
  }

  /// Returns the snapshot's word; empty unless the store holds all of `builds`, as `complete` says.
  std::string finish(const std::vector<Build>& builds, bool complete) {
    std::string word;
    if (sink() != nullptr) {
      if (complete) error_.attempt([&] { word = save_snapshot(*visit_.store(), fingerprint_, builds); });
      if (!error_.failed()) visit_.tidy();
    }
    visit_.finish(Phase::publish);
    if (visit_.store() != nullptr) report();
    return word;
  }

 private:
  void report() const {
    const PackWriter::Totals added = writer_ ? writer_->totals() : PackWriter::Totals();
    journal_.count("publish.entries", added.entries);
    journal_.count("publish.files", added.files);
    journal_.count("publish.bytes", added.bytes);
    journal_.count("publish.stored_bytes", added.stored_bytes);
    const std::string store = visit_.store()->top().string();
    if (error_.failed()) {
      journal_.fail("publish", fmt::format("could not publish to {}: {}; if it is full, run preheat cache trim", store,
                                           error_.message()));
    } else if (!writer_) {
      journal_.warn("publish",
                    fmt::format("could not publish to {}, which is read-only; new entries: {}", store, chosen_));
    } else if (added.entries > 0) {
      journal_.pass("publish", "added " + describe_amount(added.entries, added.files, added.bytes));
    } else {
      journal_.pass("publish", "nothing new");
    }
  }

  const Fingerprint& fingerprint_;
  Journal& journal_;
  StoreVisit visit_;
  std::optional<PackWriter> writer_;
  FirstError error_;
  int64_t chosen_ = 0;
};

/// For the ranks that want nothing.
class NoSink : public EntrySink {
  void begin(const Entry& /*entry*/) override {}
  void write(std::string_view /*bytes*/) override {}
  void end(bool /*whole*/) override {}
};

/// A leader's part in the phase. Returns the snapshot's word on the writer, if there is one.
std::string publish_group(const CacheConfig& config, const Communicator& group, const Fingerprint& fingerprint,
                          Journal& journal) {
  const LocalCache cache(config);
  std::optional<Publisher> publisher;
  if (group.rank() == kWriter) publisher.emplace(config, fingerprint, journal);
  FirstError node_error;
  std::vector<Build> builds;
  bool sent_all = true;
  bool settled = false;
  for (int round = 0; round < kDeliveryRounds && !settled; ++round) {
    journal.progress("publishing to the store");
    Survey survey;
    node_error.attempt([&] {
      cache.prepare();
      survey = survey_cache(cache, sent_all ? Scrutiny::changes : Scrutiny::every_byte);
    });
    Census census(group, survey);
    builds = census.builds();
    std::vector<bool> wanted = publisher ? publisher->choose(builds) : std::vector<bool>();
    EntrySink* sink = publisher ? publisher->sink() : nullptr;
    if (sink == nullptr) wanted.assign(builds.size(), false);

    sent_all = true;
    const auto read = [&](size_t index, EntrySink& out) { sent_all = census.send(index, out) && sent_all; };
    NoSink nowhere;
    deliver(group, census.offers(), wanted, {read, node_error},
            {sink != nullptr ? *sink : nowhere, publisher ? publisher->error() : node_error});
    if (publisher) publisher->commit();
    settled = group.all(sent_all);
  }
  if (node_error.failed()) journal.fail("cache", node_error.message());
  if (!sent_all) journal.warn("cache", "some entries kept changing as they were read, and were not published");
  const bool complete = group.all(!node_error.failed()) && settled;
  return publisher ? publisher->finish(builds, complete) : "";
}

}  // namespace

PublishResult publish_cache(const Config& config, const Cluster& cluster, const Fingerprint& fingerprint,
                            Journal& journal) {
  std::string snapshot;
  if (cluster.leads_node()) {
    const Communicator group = cluster.leaders().split(fingerprint.id());
    const std::string word = publish_group(config.cache, group, fingerprint, journal);
    const bool complete = cluster.leaders().all(group.rank() != kWriter || !word.empty());
    std::vector<std::string> words = cluster.leaders().gather(word, 0);
    std::erase(words, "");
    std::ranges::sort(words);
    if (complete) snapshot = fmt::to_string(fmt::join(words, " "));
  }
  return {cluster.world().broadcast(snapshot, 0)};
}

}  // namespace preheat
