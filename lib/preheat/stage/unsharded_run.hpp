#pragma once

#include "preheat/capture/state_snapshot.hpp"
#include "preheat/report/journal.hpp"
#include "preheat/stage/sharded_model.hpp"

namespace preheat {

/// What one rank of the sharded model should have got, in fp32.
struct UnshardedResults {
  at::Tensor loss;
  NamedTensors gradients;  ///< This rank's shards, by the weights' names.
  PassResults passes;      ///< At this rank's stages and positions.
};

/// Runs the whole decoder on this rank alone, in fp32 from the same initial weights, over this replica's `tokens`. It
/// shares no layer's code with the sharded model. Only one block exists at a time, made anew from its seed, so the
/// model need not fit in this rank's memory.
///
/// Collective over the world: the replicas' results are summed through the host, not by the device under test.
UnshardedResults run_unsharded(const ShardedModel& model, const at::Tensor& tokens, const Cluster& cluster,
                               Journal& journal);

}  // namespace preheat
