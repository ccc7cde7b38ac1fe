#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "preheat/capture/graph.hpp"
#include "preheat/capture/state_snapshot.hpp"
#include "preheat/capture/training_rank.hpp"

namespace preheat {

/// When the warmup captures a graph.
enum class GraphKind {
  keyed,        ///< Once for each key, in the first warmup step that has it.
  optimizer,    ///< Once, before the second warmup step.
  fp8_refresh,  ///< Once, before the last refresh with exact scales. Never, if the run has no FP8.
};

using NamedValues = std::map<std::string, double>;

struct GraphDefinition {
  std::string name;
  GraphKind kind = GraphKind::keyed;
  /// The device work; the key is empty unless the graph is keyed. It must be deterministic, communicate only through
  /// the rank's groups, and write its results in place. It may leave an autograd tape for a graph of the same kind that
  /// is defined later: the warmup runs and captures the bodies of one kind in the order of their definitions.
  std::function<void(const GraphKey& key)> body;
  /// Optional. Host values that the body bakes in on purpose. A replay is refused if one is not what it was.
  std::function<NamedValues()> frozen;
};

/// What the warmup needs of a trainer.
struct Training {
  /// One whole step, with its graphs run through StepGraphs::run. The warmup repeats and skips steps, and runs some
  /// without communication, so what it does may depend only on the Step and the state.
  std::function<void(const Step& step)> step;
  /// Every tensor that a step writes and that outlives it: weights, gradients, optimizer state, inputs and outputs.
  std::function<NamedTensors()> state;
  /// Optional. Finishes the gathers that a step has left in flight.
  std::function<void()> flush;
};

/// A check of the warmup failed. All ranks throw the same one, which names the rank, its host, the check and the graph.
class WarmupFailure : public CaptureError {
 public:
  WarmupFailure(const std::string& message, int culprit) : CaptureError(message), culprit_(culprit) {}

  /// The lowest rank at fault.
  int culprit() const { return culprit_; }

 private:
  int culprit_;
};

class GraphTable;

/// All the graphs of one rank's training run.
class StepGraphs {
 public:
  explicit StepGraphs(const TrainingRank& rank);
  StepGraphs(const StepGraphs&) = delete;
  StepGraphs& operator=(const StepGraphs&) = delete;
  ~StepGraphs();

  /// Throws CaptureError if the name is taken, or once the warmup has begun.
  void define(GraphDefinition definition);

  /// Collective, and only once. Runs the plan's steps, captures every graph, and proves each against eager. Afterwards
  /// the state and the device's random state are what they were. Throws WarmupFailure.
  void warm_up(const Training& training);

  /// After the warmup, replays the graph, and never captures or runs a body. Before it, runs the body eagerly. Throws
  /// CaptureError, naming the graph and the key, if they were not planned, an input is gone or a frozen value differs.
  void run(const std::string& name, const GraphKey& key = {});

  /// How many graphs this rank has captured.
  int64_t captured() const;

 private:
  const RankParts& rank_;
  std::unique_ptr<GraphTable> table_;
};

}  // namespace preheat
