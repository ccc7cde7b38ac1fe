#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace preheat {

struct Gpu {
  unsigned index = 0;
  std::string uuid;
  std::string error;                ///< Why it could not be asked, if so.
  uint64_t uncorrected_errors = 0;  ///< Since the driver was loaded.
  bool ecc_off = false;             ///< It has ECC, and that is turned off.
  bool repair_pending = false;      ///< Bad memory is taken out of use only at the next reset.
  bool repair_failed = false;
};

/// This node's GPUs, from the driver's management library, which opens no CUDA context. There are none if the library
/// or the driver is absent. Throws if they are present and do not work.
std::vector<Gpu> query_gpus();

}  // namespace preheat
