#pragma once

#include <memory>
#include <string>

#include "preheat/cluster/cluster.hpp"
#include "preheat/config/config.hpp"
#include "preheat/device/collectives.hpp"

namespace preheat {

/// What a rank computes on. Opening one holds no driver context, so that a rehearsal has the whole device.
class Device {
 public:
  virtual ~Device() = default;

  /// As PyTorch names it: "cpu" or "cuda:3".
  virtual std::string name() const = 0;

  /// Collective over `group`, whose ranks and deadlines the result takes.
  virtual std::unique_ptr<Collectives> connect(const Communicator& group) = 0;

  virtual std::shared_ptr<std::byte[]> allocate(size_t bytes) = 0;
  /// Copies within the device's memory, or between it and the host's.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
};

/// This rank's device. Throws UsageError if the choice cannot be met.
std::unique_ptr<Device> open_device(DeviceChoice choice);

}  // namespace preheat
