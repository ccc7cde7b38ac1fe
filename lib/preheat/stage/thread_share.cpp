#include "preheat/stage/thread_share.hpp"

#include <sched.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <thread>

namespace preheat {

int thread_share(const Communicator& node) {
  cpu_set_t own{};
  const bool known = ::sched_getaffinity(0, sizeof own, &own) == 0;  // it fails on hosts of over 1,024 cores
  int sharers = 0;
  for (const std::string& bytes : node.all_gather(std::string(reinterpret_cast<const char*>(&own), sizeof own))) {
    cpu_set_t common{};
    std::memcpy(&common, bytes.data(), sizeof common);
    CPU_AND(&common, &common, &own);
    if (!known || CPU_COUNT(&common) > 0) ++sharers;
  }
  return std::max(1, (known ? CPU_COUNT(&own) : static_cast<int>(std::thread::hardware_concurrency())) / sharers);
}

}  // namespace preheat
