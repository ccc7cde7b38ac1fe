#include "preheat/capture/device_scope.hpp"

#include <c10/core/AutogradState.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <sys/resource.h>

#include "preheat/capture/cuda_backend.hpp"

namespace preheat {

DeviceScope::DeviceScope(c10::Device device, void* stream)
    : device_(device), threaded_backward_(c10::AutogradState::get_tls_state().get_multithreading_enabled()) {
  if (!device.is_cpu()) stream_.reset_stream(adopt_cuda_stream(device, stream));
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

DeviceScope::~DeviceScope() { c10::AutogradState::get_tls_state().set_multithreading_enabled(threaded_backward_); }

int64_t DeviceScope::peak_memory() const {
  if (!device_.is_cpu()) {
    return c10::getDeviceAllocator(device_.type())->getDeviceStats(device_.index()).reserved_bytes.front().peak;
  }
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

}  // namespace preheat
