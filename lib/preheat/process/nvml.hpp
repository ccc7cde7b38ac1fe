#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace preheat {

struct Gpu {
  unsigned index = 0;
  std::string uuid;
  std::string architecture;         ///< "sm_90"; empty if it is not known.
  std::string model;                ///< "NVIDIA H100 PCIe"; likewise.
  std::string error;                ///< Why it could not be asked, if so.
  uint64_t uncorrected_errors = 0;  ///< Since the driver was loaded.
  bool ecc_off = false;             ///< It has ECC, and that is turned off.
  bool repair_pending = false;      ///< Bad memory is taken out of use only at the next reset.
  bool repair_failed = false;
};

struct NodeGpus {
  std::string driver;  ///< Its version; empty if it is not known.
  std::vector<Gpu> gpus;
};

/// This node's GPUs, from the driver's management library, which opens no CUDA context. There are none if the library
/// or the driver is absent. Throws if they are present and do not work.
NodeGpus query_gpus();

}  // namespace preheat
