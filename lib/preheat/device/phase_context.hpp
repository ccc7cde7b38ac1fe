#pragma once

#include "preheat/cluster/cluster.hpp"
#include "preheat/config/config.hpp"
#include "preheat/device/device.hpp"
#include "preheat/process/environment.hpp"
#include "preheat/report/journal.hpp"

namespace preheat {

/// What a phase works with on one rank.
///
/// A phase puts its findings in the journal and returns; the runner then holds the vote. All ranks must make the same
/// collective calls, so a rank that cannot go on either agrees on that with the others (Communicator::all) or throws.
/// An exception ends the run on every rank, and names the rank that threw as the culprit.
struct PhaseContext {
  const Config& config;
  const Cluster& cluster;
  Device& device;
  Journal& journal;
  const JobSite& site;
};

}  // namespace preheat
