#pragma once

#include <list>
#include <string>
#include <vector>

#include "preheat/cluster/communicator.hpp"

namespace preheat {

/// Messages between ranks that never wait, so that a dead or cut-off peer cannot hold up the sender. Those from one
/// rank arrive in order. A message that cannot be delivered is dropped: silence is what the receiver acts on.
class ControlChannel {
 public:
  struct Message {
    int peer = 0;
    std::string bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  /// Collective.
  explicit ControlChannel(const Communicator& world) : communicator_(world.duplicate()) {}

  void post(int peer, std::string bytes);
  /// The messages that have arrived whole since the last call.
  std::vector<Message> collect();
  /// Whether everything posted has left, as of the last collect().
  bool flushed() const { return sending_.empty(); }

 private:
  Communicator communicator_;
  std::list<Message> sending_;
  std::list<Message> receiving_;
};

}  // namespace preheat
