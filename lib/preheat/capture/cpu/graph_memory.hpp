#pragma once

#include <ATen/core/Tensor.h>

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace preheat {

/// The memory that a CPU graph's nodes work on. Each storage seen in the capture gets a stand-in, which the nodes hold
/// instead. So the graph keeps no input alive, and a temporary has memory only from its first node to its last: a
/// replay needs no more than an eager run does.
class GraphMemory {
 public:
  // During capture. Nodes are numbered from 0.

  /// An operator has just made this tensor: with values, or as an allocation alone.
  void note_made(const at::Tensor& tensor, bool has_values);
  /// An operator is about to write this tensor.
  void note_write(const at::Tensor& tensor);
  /// The tensor's present layout over the stand-in. `user` names the node's operator in errors.
  at::Tensor pin(const at::Tensor& tensor, size_t node, const std::string& user);
  /// Undoes the capture's writes, and settles which storages are inputs, outputs, constants and temporaries.
  void end_capture();

  // During replay.

  std::optional<std::string> lost_input() const;
  void before(size_t node);
  /// Makes `result` the values of the pinned tensor.
  void take(const at::Tensor& pinned, const at::Tensor& result);
  void after(size_t node);

 private:
  enum class Source { caller, result, allocation };

  struct Buffer {
    c10::weak_intrusive_ptr<c10::StorageImpl> original;  ///< Weak, but it stops the address from being reused.
    c10::Storage stand_in;
    Source source = Source::caller;
    bool written = false;
    bool floating = false;
    bool temporary = false;
    c10::Storage memory;  ///< What the stand-in points into, where the graph owns that.
    c10::Storage saved;   ///< The bytes from before the first write, or those that the host put there.
    std::optional<size_t> first_node;
    size_t last_node = 0;
    std::string first_use;

    void use(c10::Storage storage);
  };

  Buffer& buffer_of(const at::Tensor& tensor);
  void settle(Buffer& buffer);

  std::deque<Buffer> buffers_;
  std::unordered_map<const c10::StorageImpl*, Buffer*> by_storage_;  ///< Originals and stand-ins alike.
  std::vector<const Buffer*> inputs_;
  std::map<size_t, std::vector<Buffer*>> allocated_at_;
  std::map<size_t, std::vector<Buffer*>> released_at_;
};

}  // namespace preheat
