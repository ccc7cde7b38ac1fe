// The CUDA runtime and cuBLAS of the stand-in.
#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>

#include "stand_in.hpp"

namespace stand_in {
namespace {

std::map<const std::byte*, size_t> allocations;  // each is followed by as many bytes again, which hold its values
bool has_context = false;
int any_handle = 0;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

template <class Handle>
cudaError_t give_handle(Handle* handle) {
  *handle = reinterpret_cast<Handle>(&any_handle);
  return cudaSuccess;
}

void use_stream() {
  require(has_context, "a device is chosen before it is used");
  require(!nccl_is_enqueuing(), "no CUDA call while NCCL is still enqueuing");
}

}  // namespace

bool faulty(const std::string& fault) { return variable("STAND_IN_GPU_FAULT") == fault; }
std::filesystem::path folder() { return variable("STAND_IN_GPU_FOLDER"); }

std::filesystem::path log_file() { return folder() / ("calls-" + std::to_string(::getpid()) + ".log"); }
void log(const std::string& line) { std::ofstream(log_file(), std::ios::app) << line + '\n'; }

bool require(bool kept, const std::string& rule) {
  if (!kept) log("VIOLATION: " + rule);
  return kept;
}

std::byte* reachable(const void* address) {
  auto* const byte = static_cast<std::byte*>(const_cast<void*>(address));
  const auto after = allocations.upper_bound(byte);
  if (after == allocations.begin()) return byte;
  const auto& [start, size] = *std::prev(after);
  return byte < start + size ? byte + size : byte;
}

}  // namespace stand_in

using namespace stand_in;

extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(variable("STAND_IN_GPU_UUIDS").size());
  if (faulty("old driver")) return cudaErrorInsufficientDriver;
  return *count == 0 ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  *properties = {};
  properties->uuid.bytes[0] = variable("STAND_IN_GPU_UUIDS").at(index);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  const std::scoped_lock lock(mutex);
  if (::gettid() == ::getpid()) log("cudaSetDevice " + std::to_string(index));
  thread_has_device = true;
  has_context = true;
  return cudaSuccess;
}

cudaError_t cudaDeviceReset() {
  const std::scoped_lock lock(mutex);
  log("cudaDeviceReset");
  require(live_communicators() == 0 && allocations.empty(), "nothing outlives its context");
  has_context = false;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "the stand-in's fault";
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned /*flags*/) { return give_handle(handle); }

cudaError_t cudaStreamDestroy(cudaStream_t /*handle*/) {
  const std::scoped_lock lock(mutex);
  require(live_communicators() == 0, "communicators go before their stream");
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t /*handle*/) {
  const std::scoped_lock lock(mutex);
  use_stream();
  if (faulty("kernel error") && !stream.empty()) return cudaErrorECCUncorrectable;
  if (stream.empty()) return cudaSuccess;
  while (!stream.empty() && stream.front()()) stream.pop_front();
  return cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t /*handle*/) {
  require(false, "a wait is polled");
  return cudaErrorNotPermitted;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  const std::scoped_lock lock(mutex);
  use_stream();
  if (faulty("no memory")) return cudaErrorMemoryAllocation;
  const size_t size = (bytes / ::getpagesize() + 1) * ::getpagesize();
  *memory = ::mmap(nullptr, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ::mprotect(*memory, size, PROT_NONE);
  allocations[static_cast<std::byte*>(*memory)] = size;
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  const std::scoped_lock lock(mutex);
  ::munmap(memory, 2 * allocations.extract(static_cast<std::byte*>(memory)).mapped());
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/, cudaStream_t /*on*/) {
  const std::scoped_lock lock(mutex);
  use_stream();
  require(stream.empty(), "a copy of pageable memory, which blocks, does not wait behind other work");
  stream.emplace_back([=] { return std::memcpy(reachable(to), reachable(from), bytes) != nullptr; });
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return give_handle(event); }
cudaError_t cudaEventDestroy(cudaEvent_t /*event*/) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t /*event*/, cudaStream_t /*on*/) { return cudaSuccess; }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t /*start*/, cudaEvent_t /*end*/) {
  *milliseconds = faulty("slow") ? 20 : 1;
  return stream.empty() ? cudaSuccess : cudaErrorNotReady;
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) { return static_cast<cublasStatus_t>(give_handle(handle)); }
cublasStatus_t cublasDestroy(cublasHandle_t /*handle*/) { return CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetStream(cublasHandle_t /*handle*/, cudaStream_t /*on*/) { return CUBLAS_STATUS_SUCCESS; }

// A real product of this size would take a CPU minutes, so this multiplies element by element.
cublasStatus_t cublasSgemm(cublasHandle_t, cublasOperation_t, cublasOperation_t, int rows, int columns, int,
                           const float*, const float* left, int, const float* right, int, const float*, float* product,
                           int) {
  const std::scoped_lock lock(mutex);
  use_stream();
  stream.emplace_back([=] {
    const auto floats = [](const float* address) { return reinterpret_cast<float*>(reachable(address)); };
    std::transform(floats(left), floats(left) + rows * columns, floats(right), floats(product), std::multiplies());
    if (faulty("wrong product")) *floats(product) += 1;
    return true;
  });
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
