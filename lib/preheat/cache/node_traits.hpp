#pragma once

// The parts of a fingerprint that come from the node rather than from Python. Each reads "none" if it is missing.

#include <string>

#include "preheat/process/environment.hpp"

namespace preheat {

/// The first line of `--version`, from the C++ compiler that Inductor would run.
std::string compiler_version(const JobSite& site);

/// What -march=native builds for, given the text of /proc/cpuinfo: "x86_64 avx2 1f0c6a2e". The last word stands for
/// all the instruction set extensions, and for no flag that only tells of the kernel, the firmware or a hypervisor.
std::string instruction_set(const std::string& cpuinfo);

struct GpuTraits {
  std::string architectures = "none";  ///< "sm_90", of all the node's GPUs.
  std::string models = "none";         ///< "NVIDIA H100 PCIe", of the same.
  std::string driver = "none";
};

/// Asks NVML, which makes no CUDA context.
GpuTraits gpu_traits();

}  // namespace preheat
