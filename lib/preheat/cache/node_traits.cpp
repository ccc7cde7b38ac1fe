#include "preheat/cache/node_traits.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <spawn.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <set>
#include <sstream>
#include <vector>

#include "preheat/cache/digest.hpp"
#include "preheat/files/files.hpp"
#include "preheat/files/shared_library.hpp"

namespace preheat {
namespace {

constexpr int kVersionTimeoutMs = 30'000;

/// How the flags of x86 extensions that a compiler can emit begin.
constexpr std::array<std::string_view, 22> kExtensions = {
    "amx",   "avx512", "avx2", "avx",    "sse", "ssse3",  "pni",  "fma",  "f16c",    "bmi",  "abm",
    "movbe", "popcnt", "adx",  "pclmul", "aes", "sha_ni", "gfni", "vaes", "vpclmul", "cx16", "apx"};

std::string first_line_of_version(const fs::path& program, const JobSite& site) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) return {};
  const Descriptor output(ends[0]);
  Descriptor input(ends[1]);

  Environment variables = site.variables;
  variables["LC_ALL"] = "C";
  std::vector<std::string> assignments;
  for (const auto& [name, value] : variables) assignments.push_back(name + "=" + value);
  std::vector<char*> environment;
  for (std::string& assignment : assignments) environment.push_back(assignment.data());
  environment.push_back(nullptr);
  std::string path = program.string();
  std::string option = "--version";
  const std::array<char*, 3> arguments = {path.data(), option.data(), nullptr};

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input.get(), STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t child = 0;
  const int failure = ::posix_spawn(&child, path.c_str(), &actions, nullptr, arguments.data(), environment.data());
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) return {};
  input.close();

  std::string text;
  std::array<char, 1024> buffer{};
  while (text.find('\n') == std::string::npos && text.size() < buffer.size()) {
    pollfd readable{.fd = output.get(), .events = POLLIN};
    const int ready = ::poll(&readable, 1, kVersionTimeoutMs);
    if (ready < 0 && errno == EINTR) continue;
    const ssize_t count = ready > 0 ? ::read(output.get(), buffer.data(), buffer.size()) : 0;
    if (count <= 0) break;
    text.append(buffer.data(), static_cast<size_t>(count));
  }
  ::kill(child, SIGKILL);
  ::waitpid(child, nullptr, 0);
  return text.substr(0, text.find('\n'));
}

/// Calls an NVML function, and tells whether it is there and succeeded.
template <class... Arguments>
bool call(const SharedLibrary& library, const char* name, Arguments... arguments) {
  const auto function = library.function<int(Arguments...)>(name);
  return function != nullptr && function(arguments...) == 0;
}

}  // namespace

std::string compiler_version(const JobSite& site) {
  const std::optional<fs::path> compiler = find_program(value_of(site.variables, "CXX", "g++"), site);
  if (!compiler) return "none";
  const std::string line = first_line_of_version(*compiler, site);
  return line.empty() ? compiler->filename().string() + " of unknown version" : line;
}

std::string instruction_set(const std::string& cpuinfo) {
  std::set<std::string> extensions;
  std::istringstream lines(cpuinfo);
  for (std::string line; extensions.empty() && std::getline(lines, line);) {
    const bool is_arm = line.starts_with("Features");  // which lists nothing but extensions
    if (!is_arm && !line.starts_with("flags")) continue;
    std::istringstream flags(line.substr(line.find(':') + 1));
    for (std::string flag; flags >> flag;) {
      const auto begins = [&](std::string_view beginning) { return flag.starts_with(beginning); };
      if (is_arm || std::ranges::any_of(kExtensions, begins)) extensions.insert(flag);
    }
  }
  std::string widest = "base";
  for (const char* flag : {"asimd", "sve", "sve2", "sse4_2", "avx", "avx2", "avx512f", "amx_tile"}) {
    if (extensions.contains(flag)) widest = flag;
  }
  utsname system{};
  ::uname(&system);
  const Digest all = digest_of(fmt::to_string(fmt::join(extensions, " ")));
  return fmt::format("{} {} {}", std::string_view(system.machine), widest, all.hex().substr(0, 8));
}

GpuTraits gpu_traits() {
  GpuTraits traits;
  const SharedLibrary nvml("libnvidia-ml.so.1");
  if (!call(nvml, "nvmlInit_v2")) return traits;
  std::array<char, 96> driver{};
  if (call(nvml, "nvmlSystemGetDriverVersion", driver.data(), unsigned{driver.size()})) traits.driver = driver.data();
  unsigned count = 0;
  call(nvml, "nvmlDeviceGetCount_v2", &count);
  std::set<std::string> architectures;
  std::set<std::string> models;
  for (unsigned index = 0; index < count; ++index) {
    void* device = nullptr;
    int major = 0;
    int minor = 0;
    if (call(nvml, "nvmlDeviceGetHandleByIndex_v2", index, &device) &&
        call(nvml, "nvmlDeviceGetCudaComputeCapability", device, &major, &minor)) {
      architectures.insert(fmt::format("sm_{}{}", major, minor));
      std::array<char, 96> model{};
      if (call(nvml, "nvmlDeviceGetName", device, model.data(), unsigned{model.size()})) models.insert(model.data());
    }
  }
  call(nvml, "nvmlShutdown");
  if (!architectures.empty()) traits.architectures = fmt::to_string(fmt::join(architectures, " "));
  if (!models.empty()) traits.models = fmt::to_string(fmt::join(models, ", "));
  return traits;
}

}  // namespace preheat
