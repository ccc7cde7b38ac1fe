#include "preheat/device/device.hpp"

#include "preheat/device/mpi/cpu_device.hpp"

namespace preheat {

std::unique_ptr<Device> open_device(DeviceChoice choice) {
  if (choice == DeviceChoice::cuda) {
    throw UsageError("device is cuda, but this build of Preheat has no CUDA back end; use auto or cpu", "device");
  }
  if (choice == DeviceChoice::xla)
    throw UsageError("device is xla, which only preheat plan accepts; use auto or cpu", "device");
  return open_cpu_device();
}

}  // namespace preheat
