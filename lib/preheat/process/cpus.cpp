#include "preheat/process/cpus.hpp"

#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <set>
#include <thread>

#include "preheat/process/ancestry.hpp"

namespace preheat {
namespace {

constexpr int kMostCpus = 16384;
using Mask = std::array<cpu_set_t, kMostCpus / CPU_SETSIZE>;

void add_cpus_of(pid_t process, Mask& mask) {
  Mask more{};
  if (::sched_getaffinity(process, sizeof more, more.data()) == 0) {
    CPU_OR_S(sizeof mask, mask.data(), mask.data(), more.data());
  }
}

/// True of a rank, and of a wrapper script between it and the launcher.
bool was_launched(pid_t process) {
  std::ifstream variables(fmt::format("/proc/{}/environ", process));
  for (std::string variable; std::getline(variables, variable, '\0');) {
    if (variable.starts_with("PMIX_RANK=")) return true;
  }
  return false;
}

}  // namespace

std::vector<int> unbound_cpus() {
  Mask mask{};
  pid_t process = ::getpid();
  add_cpus_of(process, mask);
  while (was_launched(process) && (process = parent_of(process)) > 0) add_cpus_of(process, mask);

  // The launcher may have more than the job's control group allows. A thread that asks for all gets what is allowed.
  std::thread([&] {
    if (::sched_setaffinity(0, sizeof mask, mask.data()) == 0) ::sched_getaffinity(0, sizeof mask, mask.data());
  }).join();
  std::vector<int> cpus;
  for (int cpu = 0; cpu < kMostCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof mask, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

int count_cores(const std::vector<int>& cpus) {
  std::set<std::string> cores;
  for (const int cpu : cpus) {
    std::string siblings = std::to_string(cpu);
    std::ifstream(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)) >> siblings;
    cores.insert(siblings);
  }
  return std::max(1, static_cast<int>(cores.size()));
}

}  // namespace preheat
