#include "preheat/capture/training_rank.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <exception>

#include "preheat/capture/rank_parts.hpp"
#include "preheat/cluster/launch.hpp"

namespace preheat {

/// Starts MPI unless the program has, and ends it only then.
class MpiLifetime {
 public:
  MpiLifetime() {
    int ended = 0;
    MPI_Finalized(&ended);
    if (ended != 0) {
      throw UsageError("MPI has ended, and cannot start again; for several TrainingRanks in turn, start MPI yourself");
    }
    int started = 0;
    MPI_Initialized(&started);
    owned_ = started == 0;
    if (!owned_) return;
    const Launch launch = read_launch(current_environment());
    refuse_singletons(launch);
    start_mpi();
    refuse_singletons(launch, Communicator::world().size());
  }
  MpiLifetime(const MpiLifetime&) = delete;
  MpiLifetime& operator=(const MpiLifetime&) = delete;

  // Finalising is collective, and an exception means that the peers may never take part.
  ~MpiLifetime() {
    if (owned_ && std::uncaught_exceptions() == 0) MPI_Finalize();
  }

 private:
  bool owned_ = false;
};

namespace {

/// Collective. Throws, on all ranks, the refusal of the first rank that has one.
void share_refusal(const Communicator& world, const std::string& refusal) {
  const auto first = static_cast<int>(world.all_reduce(refusal.empty() ? world.size() : world.rank(), Reduction::min));
  if (first == world.size()) return;
  const std::string text = world.broadcast(refusal, first);
  throw UsageError(world.all(refusal == text) ? text : fmt::format("on rank {}, {}", first, text));
}

Config read_trainer_config(const Communicator& world, const fs::path& file, const std::vector<std::string>& overrides) {
  Config config;
  std::string refusal;
  try {
    config = load_config(file, overrides);
    if (!config.capture) {
      throw UsageError("the config has no capture section; list the run's keys in capture.segments");
    }
    const RankGrid grid(config.parallel, world.size());
    std::ignore = StepSchedule(*config.capture, config.batch.value_or(BatchConfig()), grid.size(Axis::dp));
  } catch (const UsageError& error) {
    refusal = config.locate(error);
  }
  share_refusal(world, refusal);
  // These two decide which collectives come next.
  const auto require_same = [&](const std::string& what, const nlohmann::json& value) {
    const bool same = world.broadcast(value.dump(), 0) == value.dump();
    share_refusal(world, same ? "" : what + " is not that of rank 0; give all ranks the same one");
  };
  require_same("the parallel section", config.parallel);
  require_same("the device setting", static_cast<int>(config.device));
  return config;
}

}  // namespace

/// What a phase is given, for a trainer that runs outside Preheat.
struct TrainingRank::Standalone {
  Standalone(const fs::path& file, const std::vector<std::string>& overrides)
      : world(Communicator::world().duplicate()),
        config(read_trainer_config(world, file, overrides)),
        cluster(world, RankGrid(config.parallel, world.size())) {
    std::string refusal;
    try {
      device = open_device(config.device, cluster);
    } catch (const UsageError& error) {
      refusal = config.locate(error);
    } catch (const DeviceError& error) {
      refusal = error.what();
    }
    share_refusal(world, refusal);
  }

  MpiLifetime mpi;
  Communicator world;
  Config config;
  Cluster cluster;
  std::unique_ptr<Device> device;
  Journal journal;
  JobSite site;
};

TrainingRank::TrainingRank(const std::filesystem::path& config, const std::vector<std::string>& overrides)
    : standalone_(std::make_unique<Standalone>(config, overrides)) {
  Standalone& own = *standalone_;
  const auto renew = [world = own.world, limit = own.config.timeouts.of(Phase::capture)] {
    world.waits().set_deadline(Deadline::after(limit));
  };
  renew();
  parts_ =
      std::make_unique<RankParts>(PhaseContext{own.config, own.cluster, *own.device, own.journal, own.site}, renew);
}

TrainingRank::TrainingRank(const PhaseContext& context) : parts_(std::make_unique<RankParts>(context, [] {})) {}

TrainingRank::~TrainingRank() { parts_->renew_deadline(); }  // closing its groups is a wait too

int TrainingRank::index() const { return parts_->cluster.rank(); }

at::Device TrainingRank::device() const { return parts_->device; }

const TensorGroup& TrainingRank::tp() const { return parts_->groups.of(Axis::tp); }

const TensorGroup& TrainingRank::cp() const { return parts_->groups.of(Axis::cp); }

const TensorGroup& TrainingRank::dp() const { return parts_->groups.of(Axis::dp); }

const TensorGroup& TrainingRank::pp() const { return parts_->groups.of(Axis::pp); }

int64_t TrainingRank::steps() const { return parts_->schedule.length(); }

Step TrainingRank::step(int64_t number) const { return parts_->schedule.step(number); }

const std::vector<GraphKey>& TrainingRank::keys() const { return parts_->schedule.plan().keys; }

}  // namespace preheat
