// A GPU that is not there. Preloaded into Python, it answers the CUDA calls that PyTorch and DeepGEMM make on the way
// to choosing, compiling and loading a kernel. Memory is only addresses, and a launch does nothing. Its soname is the
// driver's, so DeepGEMM's dlopen finds it too.
//
// PREHEAT_DECLARED_GPU holds "MAJOR MINOR SMS L2_BYTES SHARED_BYTES". It includes no CUDA header, so that one build
// serves wheels for both CUDA 12 and CUDA 13, and a site needs no toolkit to build it.
#include <array>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <string>

namespace {

constexpr int kSuccess = 0;
constexpr int kInvalidValue = 1;
constexpr int kFileNotFound = 301;
constexpr size_t kMemory = size_t{1} << 44;

/// The size of cudaDeviceProp, and the offsets of those fields that moved between releases.
struct Layout {
  size_t size;
  size_t sms;
  size_t l2_bytes;
  size_t threads_per_sm;
  size_t shared_bytes;
};

constexpr Layout kCuda12 = {1032, 388, 616, 624, 696};
constexpr Layout kCuda13 = {1008, 384, 596, 604, 672};

int describe(char* properties, const Layout& layout) {
  const char* declared = std::getenv("PREHEAT_DECLARED_GPU");
  if (declared == nullptr) return kInvalidValue;
  const auto next = [&] {
    char* rest = nullptr;
    const auto number = static_cast<int>(std::strtol(declared, &rest, 10));
    declared = rest;
    return number;
  };
  const auto put = [&](size_t offset, const auto& value) { std::memcpy(properties + offset, &value, sizeof value); };
  std::memset(properties, 0, layout.size);
  put(0, "declared GPU");
  put(288, kMemory);                              // totalGlobalMem
  put(296, size_t{48} << 10);                     // sharedMemPerBlock
  put(304, 65536);                                // regsPerBlock
  put(308, 32);                                   // warpSize
  put(320, 1024);                                 // maxThreadsPerBlock
  put(324, std::array{1024, 1024, 64});           // maxThreadsDim
  put(336, std::array{INT32_MAX, 65535, 65535});  // maxGridSize
  put(360, next());                               // major
  put(364, next());                               // minor
  put(layout.sms, next());
  put(layout.l2_bytes, next());
  put(layout.shared_bytes, static_cast<size_t>(next()));
  put(layout.threads_per_sm, 2048);
  return kSuccess;
}

std::deque<std::string>& loaded_files() {
  static std::deque<std::string> files;
  return files;
}

template <class Value>
int answer(Value* out, Value value) {
  *out = value;
  return kSuccess;
}

}  // namespace

extern "C" {

/// How many kernel files have been loaded, and the path of each.
int preheat_load_count = 0;
const char* preheat_loaded_file(int index) { return loaded_files().at(static_cast<size_t>(index)).c_str(); }

int cudaGetDeviceProperties_v2(char* properties, int /*device*/) { return describe(properties, kCuda12); }
int cudaGetDeviceProperties(char* properties, int /*device*/) { return describe(properties, kCuda13); }
int cudaGetDeviceCount(int* count) { return answer(count, 1); }
int cudaGetDevice(int* device) { return answer(device, 0); }
int cudaDriverGetVersion(int* version) { return answer(version, 13000); }
int cudaStreamIsCapturing(void* /*stream*/, int* status) { return answer(status, 0); }
int cudaStreamGetCaptureInfo(void* /*stream*/, int* status) { return answer(status, 0); }
int cudaStreamGetCaptureInfo_v2(void* /*stream*/, int* status) { return answer(status, 0); }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return answer(least, answer(greatest, 0)); }

int cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kMemory;
  return kSuccess;
}

int cudaMalloc(uintptr_t* address, size_t bytes) {
  constexpr uintptr_t kPage = 2 << 20;
  static std::atomic<uintptr_t> next = uintptr_t{1} << 60;  // no process can map these, so a stray access faults
  return answer(address, next.fetch_add((bytes / kPage + 1) * kPage));
}

struct PointerAttributes {
  int type;
  int device;
  const void* on_device;
  const void* on_host;
};

int cudaPointerGetAttributes(PointerAttributes* attributes, const void* pointer) {
  constexpr int kDeviceMemory = 2;
  return answer(attributes, {kDeviceMemory, 0, pointer, nullptr});
}

int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, 1);
}

int cuModuleLoad(void** module, const char* path) {
  std::FILE* file = std::fopen(path, "rb");
  if (file == nullptr) return kFileNotFound;
  std::fclose(file);
  ++preheat_load_count;
  return answer<void*>(module, &loaded_files().emplace_back(path));
}

int cuLibraryLoadFromFile(void** library, const char* path) { return cuModuleLoad(library, path); }
int cuLibraryGetKernelCount(unsigned* count, void* /*library*/) { return answer(count, 1U); }
int cuLibraryEnumerateKernels(void** kernels, unsigned /*count*/, void* library) { return answer(kernels, library); }
int cuKernelGetFunction(void** function, void* kernel) { return answer(function, kernel); }
int cuModuleGetFunction(void** function, void* module, const char* /*name*/) { return answer(function, module); }
int cuGetErrorName(int /*error*/, const char** name) { return answer(name, "CUDA_ERROR_FILE_NOT_FOUND"); }
int cuGetErrorString(int /*error*/, const char** text) { return answer(text, "the kernel's file cannot be read"); }

// These succeed and do nothing. The caller removes the arguments, so they need not be declared.
#define PREHEAT_IGNORE(function) \
  int function() { return kSuccess; }
PREHEAT_IGNORE(cuFuncSetAttribute)
PREHEAT_IGNORE(cuLaunchKernelEx)
PREHEAT_IGNORE(cuLibraryUnload)
PREHEAT_IGNORE(cuModuleUnload)
PREHEAT_IGNORE(cuTensorMapEncodeTiled)
PREHEAT_IGNORE(cublasLtCreate)
PREHEAT_IGNORE(cublasLtDestroy)
PREHEAT_IGNORE(cudaDeviceSynchronize)
PREHEAT_IGNORE(cudaFree)
PREHEAT_IGNORE(cudaGetLastError)
PREHEAT_IGNORE(cudaLaunchKernel)
PREHEAT_IGNORE(cudaLaunchKernelExC)
PREHEAT_IGNORE(cudaMemcpyAsync)
PREHEAT_IGNORE(cudaMemset2DAsync)
PREHEAT_IGNORE(cudaMemsetAsync)
PREHEAT_IGNORE(cudaPeekAtLastError)
PREHEAT_IGNORE(cudaSetDevice)
PREHEAT_IGNORE(cudaStreamSynchronize)
PREHEAT_IGNORE(cudaThreadExchangeStreamCaptureMode)

}  // extern "C"
