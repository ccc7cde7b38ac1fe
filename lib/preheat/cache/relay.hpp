#pragma once

#include <functional>
#include <string>
#include <vector>

#include "preheat/cache/entry.hpp"
#include "preheat/cluster/communicator.hpp"

namespace preheat {

/// Streams entries from one rank to some others, a frame at a time. Each receiver hands every frame on before it
/// unpacks it, so the sender's link carries the stream once or twice however many receive it.
class Relay : private EntrySink {
 public:
  /// Nothing else may send on the communicator meanwhile.
  explicit Relay(const Communicator& group) : group_(group) {}

  /// Called by every rank on the route, whose first is the sender. It calls `produce`; the others fill their `sink`.
  /// `bytes` is about how much there is to send.
  void carry(const std::vector<int>& route, uint64_t bytes, const std::function<void(EntrySink&)>& produce,
             EntrySink& sink);

 private:
  enum class Tag : char { description, begin, content, whole, withdrawn, last };

  void begin(const Entry& entry) override;
  void write(std::string_view bytes) override { add(Tag::content, bytes); }
  void end(bool whole) override { add(whole ? Tag::whole : Tag::withdrawn, {}); }

  void add(Tag tag, std::string_view bytes);
  void hand_on();
  /// Returns whether more frames follow.
  bool unpack(EntrySink& sink);

  const Communicator& group_;
  std::vector<int> next_ranks_;
  std::vector<char> frame_;
  size_t filled_ = 0;
  std::string description_;
};

}  // namespace preheat
