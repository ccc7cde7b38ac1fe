#include "preheat/cache/node_traits.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <set>
#include <sstream>

#include "preheat/cache/digest.hpp"
#include "preheat/files/files.hpp"
#include "preheat/process/nvml.hpp"
#include "preheat/process/spawn.hpp"

namespace preheat {
namespace {

constexpr int kVersionTimeoutMs = 30'000;

/// How the flags of x86 extensions that a compiler can emit begin.
constexpr std::array<std::string_view, 22> kExtensions = {
    "amx",   "avx512", "avx2", "avx",    "sse", "ssse3",  "pni",  "fma",  "f16c",    "bmi",  "abm",
    "movbe", "popcnt", "adx",  "pclmul", "aes", "sha_ni", "gfni", "vaes", "vpclmul", "cx16", "apx"};

std::string first_line_of_version(const fs::path& program, const JobSite& site) {
  Environment variables = site.variables;
  variables["LC_ALL"] = "C";
  Pipe output;
  pid_t child = 0;
  try {
    child = spawn(program, {"--version"}, variables, {-1, output.write_end.get(), -1});
  } catch (const std::system_error&) {
    return {};
  }
  output.write_end.close();

  std::string text;
  std::array<char, 1024> buffer{};
  while (text.find('\n') == std::string::npos && text.size() < buffer.size()) {
    pollfd readable{.fd = output.read_end.get(), .events = POLLIN};
    const int ready = ::poll(&readable, 1, kVersionTimeoutMs);
    if (ready < 0 && errno == EINTR) continue;
    const ssize_t count = ready > 0 ? ::read(output.read_end.get(), buffer.data(), buffer.size()) : 0;
    if (count <= 0) break;
    text.append(buffer.data(), static_cast<size_t>(count));
  }
  ::kill(child, SIGKILL);
  ::waitpid(child, nullptr, 0);
  return text.substr(0, text.find('\n'));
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
  NodeGpus node;
  try {
    node = query_gpus();
  } catch (const std::runtime_error&) {
    return traits;  // a driver that does not work is the health phase's to report
  }
  if (!node.driver.empty()) traits.driver = node.driver;
  std::set<std::string> architectures;
  std::set<std::string> models;
  for (const Gpu& gpu : node.gpus) {
    if (!gpu.architecture.empty()) architectures.insert(gpu.architecture);
    if (!gpu.model.empty()) models.insert(gpu.model);
  }
  if (!architectures.empty()) traits.architectures = fmt::to_string(fmt::join(architectures, " "));
  if (!models.empty()) traits.models = fmt::to_string(fmt::join(models, ", "));
  return traits;
}

}  // namespace preheat
