#pragma once

// The door into libpreheat_cuda. Nothing here needs CUDA, so that library is loaded only where it is wanted.

#include <memory>
#include <string>
#include <vector>

#include "preheat/device/device.hpp"

namespace preheat {

/// The GPUs that a process sees.
struct VisibleGpus {
  std::vector<std::string> uuids;  ///< By index.
  std::string absence;             ///< Why there are none.
  bool broken = false;             ///< There is a driver, and it does not work.
};

struct GpuBackend {
  /// Takes no driver context.
  VisibleGpus (*look)();
  std::unique_ptr<Device> (*open)(int index, const Communicator& world);
};

}  // namespace preheat

extern "C" const preheat::GpuBackend* preheat_gpu_backend();
