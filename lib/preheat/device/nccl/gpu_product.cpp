#include "preheat/device/nccl/gpu_product.hpp"

#include <cublas_v2.h>
#include <fmt/format.h>

#include "preheat/device/errors.hpp"

namespace preheat {
namespace {

constexpr std::string_view kProduct = "a matrix product";

void check_cublas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  const std::string text = fmt::format("{} failed in cuBLAS: {}", kProduct, cublasGetStatusString(status));
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw DeviceOutOfMemory(text);
  throw DeviceError(text);
}

std::shared_ptr<CUevent_st> record_event(cudaStream_t stream) {
  cudaEvent_t handle = nullptr;
  check_cuda(cudaEventCreate(&handle), kProduct);
  std::shared_ptr<CUevent_st> event(handle, cudaEventDestroy);
  check_cuda(cudaEventRecord(handle, stream), kProduct);
  return event;
}

}  // namespace

double multiply_on_gpu(GpuQueue& queue, const float* left, const float* right, float* product, int side) {
  cublasHandle_t handle = nullptr;
  check_cublas(cublasCreate(&handle));
  const std::shared_ptr<cublasContext> owner(handle, cublasDestroy);
  check_cublas(cublasSetStream(handle, queue.stream()));
  const auto start = [&] {
    constexpr float kOne = 1;
    constexpr float kZero = 0;
    // cuBLAS reads by columns, so it sees each matrix transposed, and the factors change places.
    check_cublas(cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, side, side, side, &kOne, right, side, left, side, &kZero,
                             product, side));
  };
  start();  // loads the kernel, and keeps the GPU busy while the host launches the timed one
  const auto before = record_event(queue.stream());
  start();
  const auto after = record_event(queue.stream());
  queue.drain(kProduct);
  float milliseconds = 0;
  check_cuda(cudaEventElapsedTime(&milliseconds, before.get(), after.get()), kProduct);
  return milliseconds / 1e3;
}

}  // namespace preheat
