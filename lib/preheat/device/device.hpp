#pragma once

#include <memory>
#include <string>

#include "preheat/cluster/cluster.hpp"
#include "preheat/config/config.hpp"
#include "preheat/device/collectives.hpp"
#include "preheat/device/errors.hpp"

namespace preheat {

/// What a rank computes on. It takes a driver context at its first use, not when it is opened.
class Device {
 public:
  virtual ~Device() = default;

  /// As PyTorch names it: "cpu" or "cuda:3".
  virtual std::string name() const = 0;
  /// The stream that orders all of its work, collectives included. Null if work is done when its call returns.
  virtual void* stream() { return nullptr; }

  /// Collective over `group`, whose ranks the result takes.
  virtual std::unique_ptr<Collectives> connect(const Communicator& group) = 0;
  /// The same, for when every rank of the world connects its own group at once. That can be much quicker.
  virtual std::unique_ptr<Collectives> connect_all(const Communicator& group) { return connect(group); }

  virtual std::shared_ptr<std::byte[]> allocate(size_t bytes) = 0;
  /// Copies within the device's memory, or between it and the host's, after all earlier work. Returns when it is done.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;

  /// The side of square matrices whose product keeps all of this device busy for about a millisecond.
  virtual size_t busy_side() const = 0;
  /// Multiplies two such matrices in its memory, stored by rows. Returns the seconds that the device spent on it.
  virtual double multiply(const float* left, const float* right, float* product) = 0;

  /// Gives up the driver context, so that a child process has the whole device. Collective. Nothing that the device
  /// gave out may be left, and no other library of this process may have used it.
  virtual void release() {}
};

/// This rank's device. Collective, and it throws only once the ranks have agreed: UsageError if no launch like this one
/// can meet the choice, and DeviceError on a rank whose node is at fault.
std::unique_ptr<Device> open_device(DeviceChoice choice, const Cluster& cluster);

}  // namespace preheat
