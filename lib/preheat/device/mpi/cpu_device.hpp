#pragma once

#include <memory>

#include "preheat/device/device.hpp"

namespace preheat {

/// The host's cores and memory, with collectives over MPI.
std::unique_ptr<Device> open_cpu_device();

}  // namespace preheat
