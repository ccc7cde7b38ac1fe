#include "preheat/run/run.hpp"

#include <nlohmann/json.hpp>

#include "preheat/run/phases.hpp"
#include "preheat/run/setup.hpp"
#include "preheat/run/watch.hpp"

namespace preheat {
namespace {

/// Rank 0's config is the one that counts. The others read theirs only for the time limit on MPI's start.
ConfigOrRefusal read_own_config(const RunRequest& request, const Launch& launch) {
  try {
    if (launch.rank == 0) return {.config = resolve_config(request, launch.world)};
    std::error_code error;
    const bool readable = fs::is_regular_file(request.config_file, error);  // a pipe can be read only once
    return {.config =
                Config{.timeouts = load_timeouts(readable ? request.config_file : fs::path(), request.overrides)}};
  } catch (const std::exception& error) {
    return {.refusal = error.what()};
  }
}

bool vote(const Communicator& world, Journal& journal) {
  const bool go_on = world.all(!journal.failed());
  journal.write({{"event", "voted"}, {"go_on", go_on}});
  return go_on;
}

/// Runs `work`. If it throws, the other ranks may be waiting for this one, so the run is given up.
template <class Work>
void guarded(Watch& watch, Journal& journal, const Config* config, Work work) {
  try {
    work();
    return;
  } catch (const UsageError& error) {
    journal.fail("config", config != nullptr ? config->locate(error) : error.what(), Fault::usage);
  } catch (const MpiError& error) {
    journal.fail("communication", error.what(), Fault::consequence);
  } catch (const PeerError& error) {
    journal.fail("communication", error.what(), Fault::consequence);
  } catch (const DeviceOutOfMemory& error) {
    journal.fail("device memory", error.what());
  } catch (const DeviceError& error) {
    journal.fail("device", error.what());
  } catch (const std::bad_alloc&) {
    journal.fail("memory", "Preheat itself ran out of memory");
  } catch (const std::exception& error) {
    const std::string_view text = error.what();  // LibTorch puts a stack trace under its first line
    journal.fail("error", std::string(text.substr(0, text.find('\n'))));
  }
  watch.abandon();
}

}  // namespace

int run(const RunRequest& request) {
  const Launch launch = read_launch(current_environment());
  // An empty --out is refused with the config, and that verdict needs a folder too.
  const RunFolder folder{fs::absolute(request.out.empty() ? RunRequest().out : request.out).lexically_normal()};
  const ConfigOrRefusal own = read_own_config(request, launch);
  Journal journal;
  Watch watch(launch, folder, journal, own.config ? own.config->timeouts : Timeouts());

  std::optional<Placement> placement;
  guarded(watch, journal, nullptr, [&] {
    refuse_singletons(launch);
    start_mpi();
    const Communicator world = Communicator::world();
    refuse_singletons(launch, world.size());
    watch.connect(world);
    placement = set_up(world, own, folder, journal);
    if (!placement) vote(world, journal);
  });
  if (!placement) return watch.finish();

  watch.set_timeouts(placement->config.timeouts);
  const PhaseContext context{placement->config, placement->cluster, *placement->device, journal, placement->site};
  Phases phases(request, context, folder);
  guarded(watch, journal, &context.config, [&] {
    for (const Phase phase : chosen_phases(request, context.config)) {
      if (phase != Phase::setup) watch.begin_phase(phase);
      phases.run(phase);
      if (!vote(context.cluster.world(), journal)) break;
    }
  });
  return watch.finish();
}

}  // namespace preheat
