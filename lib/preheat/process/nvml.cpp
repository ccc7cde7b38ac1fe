#include "preheat/process/nvml.hpp"

#include <fmt/format.h>

#include <array>
#include <stdexcept>

#include "preheat/files/shared_library.hpp"

namespace preheat {
namespace {

// From nvml.h, which a machine without the CUDA toolkit lacks.
constexpr int kSuccess = 0;
constexpr int kNotSupported = 3;
constexpr int kNoPermission = 4;
constexpr int kDriverNotLoaded = 9;
constexpr int kFunctionNotFound = 13;
constexpr int kUncorrected = 1;
constexpr int kVolatile = 0;
constexpr unsigned kTextBytes = 96;

class Nvml {
 public:
  bool present() const { return library_.loaded(); }

  template <class... Arguments>
  int call(const char* function, Arguments... arguments) const {
    auto* address = library_.function<int(Arguments...)>(function);
    return address != nullptr ? address(arguments...) : kFunctionNotFound;
  }

  void check(int code, const char* function) const {
    if (code == kSuccess) return;
    auto* describe = library_.function<const char*(int)>("nvmlErrorString");
    throw std::runtime_error(
        fmt::format("{} failed: {}", function, describe != nullptr ? describe(code) : std::to_string(code)));
  }

  template <class... Arguments>
  void require(const char* function, Arguments... arguments) const {
    check(call(function, arguments...), function);
  }

  /// Returns false if this GPU, driver or user cannot answer such a question.
  template <class... Arguments>
  bool ask(const char* function, Arguments... arguments) const {
    const int code = call(function, arguments...);
    if (code == kNotSupported || code == kNoPermission || code == kFunctionNotFound) return false;
    check(code, function);
    return true;
  }

 private:
  SharedLibrary library_{"libnvidia-ml.so.1"};
};

void describe(const Nvml& nvml, void* handle, Gpu& gpu) {
  // These come first, so that a GPU that fails a later question still counts in the node's fingerprint.
  int major = 0;
  int minor = 0;
  if (nvml.call("nvmlDeviceGetCudaComputeCapability", handle, &major, &minor) == kSuccess) {
    gpu.architecture = fmt::format("sm_{}{}", major, minor);
  }
  std::array<char, kTextBytes> text{};
  if (nvml.call("nvmlDeviceGetName", handle, text.data(), kTextBytes) == kSuccess) gpu.model = text.data();

  nvml.require("nvmlDeviceGetUUID", handle, text.data(), kTextBytes);
  gpu.uuid = text.data();

  int ecc_now = 0;
  int ecc_after_reboot = 0;
  gpu.ecc_off = nvml.ask("nvmlDeviceGetEccMode", handle, &ecc_now, &ecc_after_reboot) && ecc_now == 0;
  if (unsigned long long errors = 0;
      nvml.ask("nvmlDeviceGetTotalEccErrors", handle, kUncorrected, kVolatile, &errors)) {
    gpu.uncorrected_errors = errors;
  }

  // Ampere and later remap rows; earlier GPUs retire pages.
  unsigned corrected = 0;
  unsigned uncorrected = 0;
  unsigned pending = 0;
  unsigned failed = 0;
  if (!nvml.ask("nvmlDeviceGetRemappedRows", handle, &corrected, &uncorrected, &pending, &failed)) {
    nvml.ask("nvmlDeviceGetRetiredPagesPendingStatus", handle, &pending);
  }
  gpu.repair_pending = pending != 0;
  gpu.repair_failed = failed != 0;
}

}  // namespace

NodeGpus query_gpus() {
  const Nvml nvml;
  if (!nvml.present()) return {};
  const int started = nvml.call("nvmlInit_v2");
  if (started == kDriverNotLoaded) return {};
  nvml.check(started, "nvmlInit_v2");

  NodeGpus node;
  std::array<char, kTextBytes> driver{};
  if (nvml.call("nvmlSystemGetDriverVersion", driver.data(), kTextBytes) == kSuccess) node.driver = driver.data();
  unsigned count = 0;
  nvml.require("nvmlDeviceGetCount_v2", &count);
  for (unsigned index = 0; index < count; ++index) {
    Gpu gpu{.index = index};
    try {
      void* handle = nullptr;
      if (!nvml.ask("nvmlDeviceGetHandleByIndex_v2", index, &handle)) continue;  // it belongs to another job
      describe(nvml, handle, gpu);
    } catch (const std::runtime_error& error) {
      gpu.error = error.what();
    }
    node.gpus.push_back(std::move(gpu));
  }
  nvml.call("nvmlShutdown");
  return node;
}

}  // namespace preheat
