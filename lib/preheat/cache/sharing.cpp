#include "preheat/cache/sharing.hpp"

#include "preheat/cache/census.hpp"
#include "preheat/cache/installer.hpp"

namespace preheat {
namespace {

/// Returns whether this node could send all that it had offered.
bool share_once(const Communicator& group, const LocalCache& cache, Scrutiny scrutiny, FirstError& error) {
  Survey survey;
  error.attempt([&] {
    cache.prepare();
    survey = survey_cache(cache, scrutiny);
  });
  Census census(group, survey);
  std::vector<bool> wanted;
  for (const Build& build : census.builds()) wanted.push_back(!error.failed() && census.lacks(build));

  Installer installer(cache);
  bool sent_all = true;
  const auto read = [&](size_t index, EntrySink& sink) { sent_all = census.send(index, sink) && sent_all; };
  // A node whose disk is full goes on sending, or its peers would lack entries through no fault of theirs.
  FirstError read_error;
  deliver(group, census.offers(), wanted, {read, read_error}, {installer, error});
  if (!error.failed()) error = read_error;
  error.attempt([&] { installer.commit(survey); });
  return sent_all;
}

}  // namespace

std::string share_entries(const Cluster& cluster, const LocalCache& cache, const Fingerprint& fingerprint) {
  std::string problem;
  if (cluster.leads_node()) {
    const Communicator group = cluster.leaders().split(fingerprint.id());
    FirstError error;
    Scrutiny scrutiny = Scrutiny::changes;
    for (int round = 0; round < kDeliveryRounds && group.size() > 1; ++round) {
      const bool sent_all = share_once(group, cache, scrutiny, error);
      if (group.all(sent_all)) break;
      if (!sent_all) scrutiny = Scrutiny::every_byte;
    }
    problem = error.message();
  }
  cluster.world().barrier();
  return problem;
}

}  // namespace preheat
