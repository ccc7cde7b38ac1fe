#include "preheat/cache/fingerprint.hpp"

#include <fmt/format.h>

#include <sstream>

#include "preheat/cache/digest.hpp"
#include "preheat/cache/node_traits.hpp"
#include "preheat/cache/python_install.hpp"

namespace preheat {
namespace {

std::string text_or_nothing(const fs::path& file) { return try_read_file(file, 1 << 16).value_or(""); }

/// The string that Python source assigns to `name` at its top level; empty if there is none.
std::string assigned_text(const std::string& source, const std::string& name) {
  std::istringstream lines(source);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with(name + " ") && !line.starts_with(name + ":")) continue;
    const size_t open = line.find_first_of("'\"");
    if (open != std::string::npos) return line.substr(open + 1, line.find(line[open], open + 1) - open - 1);
  }
  return {};
}

/// Builds of one release differ in their CUDA and commit, which only the package's own version.py tells.
std::string torch_version(const PythonInstall& python) {
  const std::optional<fs::path> package = python.find_package("torch");
  const std::string source = package ? text_or_nothing(*package / "version.py") : "";
  std::string version = assigned_text(source, "__version__");
  if (version.empty()) return python.version_of({"torch"}).value_or("none");
  for (const char* platform : {"cuda", "hip"}) {
    const std::string release = assigned_text(source, platform);
    if (!release.empty()) version += fmt::format(" {} {}", platform, release);
  }
  const std::string commit = assigned_text(source, "git_version");
  if (!commit.empty() && commit != "Unknown") version += " commit " + commit.substr(0, 10);
  return version;
}

std::string triton_version(const PythonInstall& python) {
  if (auto version = python.version_of({"triton", "pytorch_triton", "pytorch_triton_rocm", "triton_rocm"})) {
    return *version;
  }
  const std::optional<fs::path> package = python.find_package("triton");
  const std::string version = package ? assigned_text(text_or_nothing(*package / "__init__.py"), "__version__") : "";
  return version.empty() ? "none" : version;
}

std::string nccl_version(const PythonInstall& python) {
  if (auto version = python.version_of({"nvidia_nccl_cu13", "nvidia_nccl_cu12", "nvidia_nccl_cu11"})) return *version;
  // Elsewhere the library's name is a link to a file that is named for its version.
  constexpr std::string_view kStem = "libnccl.so.";
  for (const fs::path& folder : {python.interpreter.parent_path().parent_path() / "lib", fs::path("/usr/lib64"),
                                 fs::path("/usr/lib/x86_64-linux-gnu"), fs::path("/usr/lib/aarch64-linux-gnu")}) {
    std::error_code error;
    const std::string name = fs::canonical(folder / "libnccl.so.2", error).filename();
    if (name.starts_with(kStem)) return name.substr(kStem.size());
  }
  return "none";
}

}  // namespace

std::string Fingerprint::text() const {
  std::string lines;
  for (const auto& [tag, value] : fields) lines += fmt::format("{}: {}\n", tag, value);
  return lines;
}

std::string Fingerprint::id_of(const std::string& text) { return digest_of(text).hex().substr(0, 16); }

Fingerprint Fingerprint::parse(const std::string& text) {
  Fingerprint fingerprint;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const size_t colon = line.find(": ");
    if (colon != std::string::npos) fingerprint.fields[line.substr(0, colon)] = line.substr(colon + 2);
  }
  return fingerprint;
}

Fingerprint take_fingerprint(const std::vector<std::string>& command, const JobSite& site) {
  const PythonInstall python = find_python(command, site).value_or(PythonInstall{.version = "none"});
  const GpuTraits gpu = gpu_traits();
  return {.fields = {{"python", python.version},
                     {"torch", torch_version(python)},
                     {"triton", triton_version(python)},
                     {"compiler", compiler_version(site)},
                     {"cpu", instruction_set(text_or_nothing("/proc/cpuinfo"))},
                     {"gpu", gpu.architectures}},
          .facts = {{"driver", gpu.driver}, {"nccl", nccl_version(python)}}};
}

}  // namespace preheat
