#pragma once

#include <memory>
#include <optional>

#include "preheat/device/phase_context.hpp"
#include "preheat/report/run_folder.hpp"

namespace preheat {

/// Rank 0's config, or the reason why it has none.
struct ConfigOrRefusal {
  std::optional<Config> config;
  std::string refusal;
};

/// What the setup phase leaves on each rank.
struct Placement {
  Config config;
  JobSite site;
  Cluster cluster;
  std::unique_ptr<Device> device;
};

/// Collective. Gives every rank the config and the job's site as rank 0 has them, and its own place and device.
/// Returns nothing, on all ranks alike, if the run cannot go on; the journals say why.
std::optional<Placement> set_up(const Communicator& world, const ConfigOrRefusal& own, const RunFolder& folder,
                                Journal& journal);

}  // namespace preheat
