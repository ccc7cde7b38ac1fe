#pragma once

#include <stdexcept>

namespace preheat {

/// This rank's device, or its driver, failed.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class DeviceOutOfMemory : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

/// A collective failed because of another rank, or of the way to it.
class PeerError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace preheat
