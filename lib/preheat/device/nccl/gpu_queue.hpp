#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <functional>
#include <future>
#include <memory>
#include <string_view>
#include <vector>

namespace preheat {

/// Throws DeviceOutOfMemory or DeviceError unless `code` is cudaSuccess.
void check_cuda(cudaError_t code, std::string_view what);

/// A rank's one stream on its GPU, with the NCCL communicators that use it. One stream gives all communicators one
/// launch order, as NCCL requires. The communicators are non-blocking, so every wait is polled and can be given up.
/// When a wait or a call fails, all of them are aborted, since any may be stuck behind the one that failed.
/// One thread uses it at a time.
class GpuQueue {
 public:
  /// Calls `done` until it says so. Throws, naming `what`, when it has waited long enough.
  using Poll = std::function<void(const std::function<bool()>& done, std::string_view what)>;
  /// Holds null once the communicator is closed or aborted. It is on the heap, since NCCL fills it from another thread.
  using Link = std::shared_ptr<ncclComm_t>;

  /// Makes the GPU the current one of this thread, which takes its driver context.
  GpuQueue(int index, Poll poll);
  GpuQueue(const GpuQueue&) = delete;
  GpuQueue& operator=(const GpuQueue&) = delete;
  ~GpuQueue();

  cudaStream_t stream() const { return stream_; }

  /// For one rank of a new communicator to make, and to give to the others.
  static ncclUniqueId new_id();
  /// Collective over the ranks that have `id`.
  Link join(const ncclUniqueId& id, int rank, int size);
  /// Collective over `parent`: its ranks that give the same `color`, ordered by `key`.
  Link split(const Link& parent, int color, int key);
  /// Collective. Every CUDA graph that holds work of the communicator must be gone. While an exception unwinds, the
  /// other ranks will not be doing the same, so then it aborts.
  void close(const Link& link) noexcept;

  /// Makes NCCL calls, and returns once their kernels are on the stream.
  void issue(const Link& link, std::string_view what, const std::function<ncclResult_t(ncclComm_t)>& calls);
  /// Waits until the stream is empty.
  void drain(std::string_view what);

 private:
  /// Waits for a call that returned `result` to complete.
  void await(ncclResult_t result, ncclComm_t communicator, std::string_view what) const;
  void or_abort(const std::function<void()>& work);
  void abort_all() noexcept;
  /// For the two calls that block even on a non-blocking communicator: abort and destroy.
  std::shared_future<void> in_background(std::function<void()> call);

  int index_;
  Poll poll_;
  cudaStream_t stream_ = nullptr;
  std::vector<Link> links_;
  std::pair<Link, Link> splitting_;  ///< A parent, and the child that it has not yet finished making.
  std::vector<std::shared_future<void>> background_;
};

}  // namespace preheat
