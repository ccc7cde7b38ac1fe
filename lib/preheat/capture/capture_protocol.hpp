#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "preheat/capture/graph.hpp"
#include "preheat/capture/state_snapshot.hpp"
#include "preheat/capture/tensor_group.hpp"
#include "preheat/cluster/communicator.hpp"
#include "preheat/config/capture.hpp"
#include "preheat/report/journal.hpp"

namespace preheat {

/// One rank's part of something to capture.
struct GraphSubject {
  std::string name;  ///< "training step".
  GraphKey key;
  at::Device device = at::kCPU;
  /// Writes the inputs and scalars of a round into their buffers. They must differ between rounds, and be the same
  /// each time that a round is asked for.
  std::function<void(int round)> prepare;
  /// The work. It must be deterministic, and communicate only through `groups`.
  std::function<void()> body;
  /// Every tensor that `prepare` or `body` writes and that outlives them.
  std::function<NamedTensors()> state;
  std::vector<TensorGroup> groups;
};

/// Captures the subject in step with all ranks of `world`, with a vote and a check in the journal for each of:
///  1. "graph key": the ranks agree on what they capture. The body then runs eagerly, which opens its connections.
///  2. "graph capture": with nothing in flight, capture succeeds and changes no state.
///  3. "graph collectives": the captured collectives are those of the eager run, and match between ranks.
///  4. "graph replay": replays with changed inputs are bit-equal to eager runs on the same buffers.
/// Returns the graph, or null on all ranks if any failed. Either way, and also after an exception, the state and the
/// random state are what they were.
std::unique_ptr<Graph> capture_checked(const GraphSubject& subject, const Communicator& world, Journal& journal);

}  // namespace preheat
