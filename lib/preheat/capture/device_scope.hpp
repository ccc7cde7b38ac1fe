#pragma once

#include <c10/core/Device.h>
#include <c10/core/StreamGuard.h>

#include <cstdint>

namespace preheat {

/// While it exists, this thread's LibTorch work goes to the device's own stream, in order with its collectives, and
/// backward passes run on this thread. Make it before any tensor on the device.
class DeviceScope {
 public:
  /// `stream` is Device::stream().
  DeviceScope(c10::Device device, void* stream);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  /// The most bytes that LibTorch has held on a GPU, or this process on a CPU, at any one time.
  int64_t peak_memory() const;

 private:
  c10::Device device_;
  c10::OptionalStreamGuard stream_;
  bool threaded_backward_;
};

}  // namespace preheat
