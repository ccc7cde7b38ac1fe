#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "preheat/capture/tensor_group.hpp"
#include "preheat/plan/step.hpp"

namespace preheat {

struct PhaseContext;
struct RankParts;

/// This process as one rank of a training run: its device, its groups, and the steps that the run will take. It must
/// outlive its graphs and all copies of its groups.
class TrainingRank {
 public:
  /// Collective over MPI's world. Reads `device`, `parallel`, `batch`, `capture` and `timeouts.capture` from a Preheat
  /// config and its "key.path=value" overrides, and plans the run. Throws UsageError on all ranks if any rank's config
  /// is refused. If the program has not started MPI, this does, and the destructor ends it.
  explicit TrainingRank(const std::filesystem::path& config, const std::vector<std::string>& overrides = {});
  /// For Preheat's own phases, and not a part of the public API.
  explicit TrainingRank(const PhaseContext& context);
  TrainingRank(const TrainingRank&) = delete;
  TrainingRank& operator=(const TrainingRank&) = delete;
  ~TrainingRank();

  /// This rank's number in the world.
  int index() const;
  at::Device device() const;

  // This rank's group on each axis. A group's rank() is the coordinate, and its size() may be 1.
  const TensorGroup& tp() const;
  const TensorGroup& cp() const;
  const TensorGroup& dp() const;
  const TensorGroup& pp() const;

  /// The length of the run.
  int64_t steps() const;
  /// Throws UsageError unless 0 <= number < steps().
  Step step(int64_t number) const;
  /// Every key of the run, in the order in which it first shows them.
  const std::vector<GraphKey>& keys() const;

 private:
  friend class StepGraphs;
  struct Standalone;

  std::unique_ptr<Standalone> standalone_;
  std::unique_ptr<RankParts> parts_;
};

}  // namespace preheat
