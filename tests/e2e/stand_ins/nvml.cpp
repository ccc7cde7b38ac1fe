// A stand-in for NVIDIA's management library, so that the GPU checks run where there is no GPU. It shows that Preheat
// acts on the answers; it cannot show that a real driver gives them.
//
// STAND_IN_GPUS lists the GPUs, as "UUID:condition" with spaces between. If it is "broken", the library cannot start.
#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

namespace {

constexpr int kSuccess = 0;
constexpr int kInvalidArgument = 2;
constexpr int kNotSupported = 3;
constexpr int kGpuIsLost = 15;
constexpr int kVersionMismatch = 18;

std::vector<std::string> gpus;

bool is(const std::string* gpu, const std::string& condition) { return gpu->ends_with(":" + condition); }

}  // namespace

extern "C" {

int nvmlInit_v2() {
  const char* list = std::getenv("STAND_IN_GPUS");
  std::istringstream words(list != nullptr ? list : "");
  gpus.assign(std::istream_iterator<std::string>(words), {});
  return gpus == std::vector<std::string>{"broken"} ? kVersionMismatch : kSuccess;
}

int nvmlShutdown() { return kSuccess; }

const char* nvmlErrorString(int code) { return code == kGpuIsLost ? "GPU is lost" : "Driver/library version mismatch"; }

int nvmlSystemGetDriverVersion(char* version, unsigned size) {
  std::snprintf(version, size, "%s", !gpus.empty() && is(&gpus.front(), "old-driver") ? "535.54" : "570.86");
  return kSuccess;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = gpus.size();
  return kSuccess;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const std::string** gpu) {
  *gpu = &gpus.at(index);
  return is(*gpu, "lost") ? kGpuIsLost : kSuccess;
}

int nvmlDeviceGetUUID(const std::string* gpu, char* uuid, unsigned size) {
  std::snprintf(uuid, size, "%s", gpu->substr(0, gpu->find(':')).c_str());
  return kSuccess;
}

int nvmlDeviceGetCudaComputeCapability(const std::string* gpu, int* major, int* minor) {
  *major = is(gpu, "ampere") ? 8 : 9;
  *minor = 0;
  return kSuccess;
}

int nvmlDeviceGetName(const std::string* gpu, char* name, unsigned size) {
  std::snprintf(name, size, "NVIDIA %s", is(gpu, "ampere") ? "A100" : is(gpu, "h20") ? "H20" : "H100");
  return kSuccess;
}

int nvmlDeviceGetEccMode(const std::string* gpu, int* current, int* pending) {
  *current = *pending = is(gpu, "ecc-off") ? 0 : 1;
  return is(gpu, "consumer") ? kNotSupported : kSuccess;
}

int nvmlDeviceGetTotalEccErrors(const std::string* gpu, int kind, int period, unsigned long long* count) {
  if (kind != 1 || period != 0) return kInvalidArgument;  // uncorrected, since the driver was loaded
  *count = is(gpu, "ecc-errors") ? 3 : 0;
  return is(gpu, "consumer") || is(gpu, "ecc-off") ? kNotSupported : kSuccess;
}

int nvmlDeviceGetRemappedRows(const std::string* gpu, unsigned* corrected, unsigned* uncorrected, unsigned* pending,
                              unsigned* failed) {
  *corrected = *uncorrected = 1;
  *pending = is(gpu, "remap-pending") ? 1 : 0;
  *failed = is(gpu, "remap-failed") ? 1 : 0;
  return is(gpu, "consumer") ? kNotSupported : kSuccess;
}
}
