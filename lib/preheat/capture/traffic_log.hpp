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
};

/// Legs that start together. The rank's later work waits for all of them.
using TrafficCall = std::vector<TrafficLeg>;
/// A rank's calls, in order.
using Traffic = std::vector<TrafficCall>;

/// While one exists, every TensorGroup of the process adds its calls to it. Outside a capture that makes each call
/// wait for its data.
class TrafficLog {
 public:
  TrafficLog();
  TrafficLog(const TrafficLog&) = delete;
  TrafficLog& operator=(const TrafficLog&) = delete;
  ~TrafficLog();

  /// The newest log, if there is one.
  static TrafficLog* current();

  Traffic calls;

 private:
  TrafficLog* outer_;
};

std::string encode_traffic(const Traffic& traffic);
Traffic decode_traffic(const std::string& bytes);

}  // namespace preheat
