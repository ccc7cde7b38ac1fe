#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace preheat {

/// One rank's part in a collective, or in one transfer. The n-th legs that ranks post on a channel meet each other.
struct TrafficLeg {
  enum class Role { same_result, own_result, sender, receiver };

  std::string channel;    ///< "the tp group of rank 0", with the direction for a transfer.
  int parties = 0;        ///< How many ranks must post it.
  std::string operation;  ///< What they must agree on: "an all-reduce (sum) of 128 Float".
  Role role = Role::same_result;
  uint64_t sent = 0;  ///< Digests of the data. Zero where there is none, and in a capture.
  uint64_t received = 0;
  std::string graph;  ///< The graph that it is a part of, if any.
};

/// Legs that start together. The rank's later work waits for all of them.
using TrafficCall = std::vector<TrafficLeg>;
/// A rank's calls, in order.
using Traffic = std::vector<TrafficCall>;

/// While one exists, every TensorGroup of the process adds its calls to it.
class TrafficLog {
 public:
  /// What becomes of a call outside a capture.
  enum class Mode {
    live,  ///< It is made, and waits for its data, so that the log can have digests.
    dry,   ///< It is not made, so it needs no peer. An all-reduce leaves its values, and any other gives zeros.
  };

  explicit TrafficLog(Mode mode = Mode::live);
  TrafficLog(const TrafficLog&) = delete;
  TrafficLog& operator=(const TrafficLog&) = delete;
  ~TrafficLog();

  /// The newest log, if there is one.
  static TrafficLog* current();

  Mode mode() const { return mode_; }
  void add(TrafficCall call);

  Traffic calls;
  std::string graph;  ///< Goes into the legs that are added from now on.

 private:
  Mode mode_;
  TrafficLog* outer_;
};

}  // namespace preheat
