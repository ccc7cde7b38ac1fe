#include "preheat/run/setup.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "preheat/cluster/launch.hpp"
#include "preheat/files/installation.hpp"
#include "preheat/health/majority.hpp"
#include "preheat/report/judge.hpp"

namespace preheat {
namespace {

/// The version that most ranks have is the right one, whichever rank 0 has.
bool versions_agree(const Communicator& world, Journal& journal) {
  const std::string own(version());
  if (world.all(world.broadcast(own, 0) == own)) {
    journal.pass("version", "Preheat " + own);
    return true;
  }
  const std::string usual = find_majority(world.all_gather(own)).value;
  if (own != usual) journal.fail("version", fmt::format("Preheat is {} here, and {} on the other nodes", own, usual));
  return false;
}

JobSite share_site(const Communicator& world) {
  std::string bytes;
  if (world.rank() == 0) {
    nlohmann::json::to_cbor(nlohmann::json::array({fs::current_path().native(), current_environment()}), bytes);
  }
  const nlohmann::json site = nlohmann::json::from_cbor(world.broadcast(bytes, 0));
  return {.folder = site.at(0).get<std::string>(), .variables = site.at(1)};
}

/// Rank 0 keeps the hosts, and who shares its run folder, for the verdict on a rank that can no longer speak.
void write_roster(const Cluster& cluster, const RunFolder& folder, Journal& journal) {
  const bool shares = !cluster.leads_node() || !read_journal(folder, 0, journal.record().run).run.empty();
  const bool node_shares = cluster.node().all(shares);
  const std::vector<std::string> answers = cluster.world().gather(node_shares ? "yes" : "", 0);
  if (cluster.rank() != 0) return;
  std::vector<int> unseen;
  for (int rank = 0; rank < std::ssize(answers); ++rank) {
    if (answers[rank].empty()) unseen.push_back(rank);
  }
  journal.write({{"event", "roster"}, {"hosts", cluster.hosts()}, {"unseen", unseen}});
}

void write_place(const Placement& placement, Journal& journal) {
  const RankGrid& grid = placement.cluster.grid();
  const int rank = placement.cluster.rank();
  nlohmann::json event = {{"event", "placed"},
                          {"stages", grid.stages(rank)},
                          {"device", placement.device->name()},
                          {"heartbeat_limit", placement.config.timeouts.heartbeat.count()}};
  for (const Axis axis : kAxes) event[name(axis)] = grid.coordinate(rank, axis);
  journal.write(std::move(event));
  journal.pass("layout", fmt::format("pp {} x tp {} x cp {} x dp {}", grid.size(Axis::pp), grid.size(Axis::tp),
                                     grid.size(Axis::cp), grid.size(Axis::dp)));
}

}  // namespace

std::optional<Placement> set_up(const Communicator& world, const ConfigOrRefusal& own, const RunFolder& folder,
                                Journal& journal) {
  if (!versions_agree(world, journal)) return std::nullopt;
  if (const std::string refusal = world.broadcast(own.refusal, 0); !refusal.empty()) {
    journal.fail("config", refusal, Fault::usage);
    return std::nullopt;
  }
  Config config = decode_config(world.broadcast(world.rank() == 0 ? encode_config(*own.config) : "", 0));
  JobSite site = share_site(world);
  Cluster cluster(world, RankGrid(config.parallel, world.size()));
  Placement placement{std::move(config), std::move(site), std::move(cluster)};
  write_roster(placement.cluster, folder, journal);
  try {
    if (!placement.config.job.command.empty()) check_placement(placement.cluster, current_environment());
    placement.device = open_device(placement.config.device, placement.cluster);
    write_place(placement, journal);
  } catch (const UsageError& error) {
    journal.fail("launch", placement.config.locate(error), Fault::usage);
  } catch (const DeviceError& error) {
    journal.fail("device", error.what());
  }
  if (world.any(journal.failed())) return std::nullopt;
  return placement;
}

}  // namespace preheat
