#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>

namespace preheat {

/// The memory that a graph reads or writes and does not own. A CUDA graph holds only addresses, and would go on using
/// them after their tensors are gone. This keeps no tensor alive.
class GraphInputs {
 public:
  /// Runs `body`, and notes the storage of every operator's arguments, those of a backward pass included.
  void watch(const std::function<void()>& body);
  /// Notes a storage that `user` works on where the dispatcher does not see it.
  void note(const at::Tensor& tensor, const char* user);
  /// Forgets the storages that are the graph's own business.
  void forget_if(const std::function<bool(at::Device device, const void* address)>& is_own);

  /// What has been freed or has moved since it was noted, if anything has.
  std::optional<std::string> lost() const;

 private:
  struct Input {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  ///< Weak, but it stops the key from being reused.
    at::Device device;
    const void* address;
    std::string first_use;
  };

  std::mutex mutex_;  ///< Autograd may use threads of its own.
  std::map<const c10::StorageImpl*, Input> inputs_;
};

/// What has become of a storage that was at `address`, as the end of a sentence. Nothing if it is still there.
std::optional<std::string> loss_of(const c10::weak_intrusive_ptr<c10::StorageImpl>& storage, const void* address);

}  // namespace preheat
