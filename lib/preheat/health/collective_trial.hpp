#pragma once

#include <array>
#include <string_view>

#include "preheat/health/pattern.hpp"

namespace preheat {

/// `sends` is a pipeline's traffic: each rank sends to the next in a ring, and receives from the one before.
enum class Operation { all_reduce, all_gather, reduce_scatter, all_to_all, sends };

inline constexpr std::array kOperations = {Operation::all_reduce, Operation::all_gather, Operation::reduce_scatter,
                                           Operation::all_to_all, Operation::sends};

constexpr std::string_view name(Operation operation) {
  constexpr std::array<std::string_view, kOperations.size()> kNames = {"all-reduce", "all-gather", "reduce-scatter",
                                                                       "all-to-all", "sends"};
  return kNames.at(static_cast<size_t>(operation));
}

/// Bytes a second as nccl-tests counts them, so that the figure compares with a link's at any number of ranks. `bytes`
/// is the size of the operation's larger buffer.
double bus_bandwidth(Operation operation, int ranks, double bytes, double seconds);

/// Runs operations within one group. Every call is collective.
class CollectiveTrial {
 public:
  /// The larger buffer of each operation has about `bytes`: a whole number of values for each rank.
  CollectiveTrial(Device& device, const Communicator& group, std::unique_ptr<Collectives> collectives, size_t bytes);

  /// Runs the operation once, and returns how many of the values that this rank got are wrong.
  int64_t count_wrong(Operation operation);
  /// The bus bandwidth over `iterations` runs, by the slowest rank's clock.
  double bandwidth(Operation operation, int64_t iterations);
  /// The seconds that one run takes with one value for each rank.
  double latency(Operation operation, int64_t iterations);

 private:
  void start(Operation operation, size_t part);
  double time(Operation operation, size_t part, int64_t iterations);

  Communicator group_;
  std::unique_ptr<Collectives> collectives_;
  size_t part_;  ///< Values for each rank.
  TestBuffer sent_;
  TestBuffer received_;
};

}  // namespace preheat
