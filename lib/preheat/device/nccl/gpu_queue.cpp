#include "preheat/device/nccl/gpu_queue.hpp"

#include <fmt/format.h>

#include <chrono>
#include <thread>
#include <utility>

#include "preheat/device/errors.hpp"

namespace preheat {
namespace {

constexpr std::chrono::seconds kAbortPatience(5);

/// Whether the call is complete. Throws if it failed.
bool nccl_done(ncclResult_t result, std::string_view what) {
  if (result == ncclSuccess || result == ncclInProgress) return result == ncclSuccess;
  const std::string_view detail = ncclGetLastError(nullptr);
  const std::string text = fmt::format("{} failed in NCCL: {}{}{}", what, ncclGetErrorString(result),
                                       detail.empty() ? "" : "; ", detail.substr(0, detail.find('\n')));
  if (result == ncclRemoteError) throw PeerError(text);
  if (detail.find("out of memory") != std::string_view::npos) throw DeviceOutOfMemory(text);
  throw DeviceError(text);
}

bool communicator_done(ncclComm_t communicator, std::string_view what) {
  ncclResult_t state = ncclInProgress;
  nccl_done(ncclCommGetAsyncError(communicator, &state), what);
  return nccl_done(state, what);
}

bool is_ready(const std::shared_future<void>& call) {
  return call.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

ncclComm_t communicator_of(const GpuQueue::Link& link) {
  if (*link == nullptr) throw PeerError("the NCCL communicator was aborted after an earlier error");
  return *link;
}

}  // namespace

void check_cuda(cudaError_t code, std::string_view what) {
  if (code == cudaSuccess) return;
  cudaGetLastError();  // or LibTorch would report it again, for its next kernel
  const std::string text = fmt::format("{} failed on the GPU: {}", what, cudaGetErrorString(code));
  if (code == cudaErrorMemoryAllocation) throw DeviceOutOfMemory(text);
  throw DeviceError(text);
}

GpuQueue::GpuQueue(int index, Poll poll) : index_(index), poll_(std::move(poll)) {
  check_cuda(cudaSetDevice(index), "taking a CUDA context");
  check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
}

GpuQueue::~GpuQueue() {
  const auto limit = std::chrono::steady_clock::now() + kAbortPatience;
  for (const std::shared_future<void>& call : background_) call.wait_until(limit);
  cudaStreamDestroy(stream_);
}

ncclUniqueId GpuQueue::new_id() {
  ncclUniqueId id{};
  nccl_done(ncclGetUniqueId(&id), "naming a communicator");
  return id;
}

GpuQueue::Link GpuQueue::join(const ncclUniqueId& id, int rank, int size) {
  const Link link = links_.emplace_back(std::make_shared<ncclComm_t>());
  or_abort([&] {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    const ncclResult_t result = ncclCommInitRankConfig(link.get(), size, id, rank, &config);
    await(result, *link, "connecting a group");
  });
  return link;
}

GpuQueue::Link GpuQueue::split(const Link& parent, int color, int key) {
  constexpr std::string_view kWhat = "splitting a communicator";
  drain(kWhat);
  splitting_ = {parent, std::make_shared<ncclComm_t>()};
  or_abort([&] {
    // The child takes the parent's settings. Its progress shows in the parent's state, and it is null until the end.
    await(ncclCommSplit(communicator_of(parent), color, key, splitting_.second.get(), nullptr), *parent, kWhat);
    await(ncclInProgress, communicator_of(splitting_.second), kWhat);
  });
  return links_.emplace_back(std::exchange(splitting_, {}).second);
}

void GpuQueue::close(const Link& link) noexcept {
  if (*link == nullptr) return;
  if (std::uncaught_exceptions() > 0) return abort_all();
  try {
    constexpr std::string_view kWhat = "closing a communicator";
    drain(kWhat);
    await(ncclCommFinalize(*link), *link, kWhat);
    std::erase(links_, link);
    // Even after a finalize, a destroy waits for the node's other ranks.
    const auto destroyed = in_background([handle = std::exchange(*link, nullptr)] { ncclCommDestroy(handle); });
    poll_([&] { return is_ready(destroyed); }, kWhat);
  } catch (const std::exception&) {
    abort_all();
  }
}

void GpuQueue::issue(const Link& link, std::string_view what, const std::function<ncclResult_t(ncclComm_t)>& calls) {
  or_abort([&] { await(calls(communicator_of(link)), *link, what); });
}

void GpuQueue::drain(std::string_view what) {
  const auto empty = [&] {
    const cudaError_t state = cudaStreamQuery(stream_);
    if (state != cudaErrorNotReady) check_cuda(state, what);
    if (state == cudaErrorNotReady) cudaGetLastError();
    // A kernel that NCCL has given up on may end, so an empty stream alone proves nothing.
    for (const Link& link : links_) communicator_done(*link, what);
    return state == cudaSuccess;
  };
  or_abort([&] { poll_(empty, what); });
}

void GpuQueue::await(ncclResult_t result, ncclComm_t communicator, std::string_view what) const {
  nccl_done(result, what);  // ncclCommSplit says ncclSuccess while it still runs, so only the communicator can tell
  poll_([&] { return communicator_done(communicator, what); }, what);
}

void GpuQueue::or_abort(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    abort_all();
    throw;
  }
}

// ncclCommAbort stops the communicator's kernels at once, but then waits for the graphs that hold them to be destroyed,
// and for other communicators' kernels. So each abort has a thread of its own, and the caller is free to unwind.
void GpuQueue::abort_all() noexcept {
  const auto [parent, child] = std::exchange(splitting_, {});
  for (const Link& link : std::exchange(links_, {})) {
    if (*link == nullptr) continue;
    in_background([handle = std::exchange(*link, nullptr), next = link == parent ? child : nullptr] {
      ncclCommAbort(handle);
      if (next && *next != nullptr) ncclCommAbort(*next);
    });
  }
}

std::shared_future<void> GpuQueue::in_background(std::function<void()> call) {
  std::packaged_task<void()> task([index = index_, call = std::move(call)] {
    cudaSetDevice(index);  // a new thread is on GPU 0, where NCCL would take a context
    call();
  });
  std::erase_if(background_, is_ready);
  background_.push_back(task.get_future().share());
  std::thread(std::move(task)).detach();
  return background_.back();
}

}  // namespace preheat
