#include "preheat/gemm/node.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include "preheat/cache/local_cache.hpp"
#include "preheat/cache/trust.hpp"
#include "preheat/gemm/failure.hpp"
#include "preheat/rehearsal/job_environment.hpp"

namespace preheat {
namespace {

fs::path find_nvcc(const JobSite& site) {
  for (const char* name : {"DG_JIT_NVCC_COMPILER", "DJ_JIT_NVCC_COMPILER"}) {
    if (const std::string path = value_of(site.variables, name); !path.empty()) return site.folder / path;
  }
  const std::string home = value_of(site.variables, "CUDA_HOME", value_of(site.variables, "CUDA_PATH"));
  if (!home.empty()) return site.folder / home / "bin/nvcc";
  return find_program("nvcc", site).value_or("/usr/local/cuda/bin/nvcc");
}

void require_plain(const fs::path& folder, std::string_view setting) {
  if (shell_quote(folder) == folder.string() && folder.string().find(':') == std::string::npos) return;
  throw GemmFailure("folders",
                    fmt::format("DeepGEMM would put {} into a shell command without quotes; choose a {} of only "
                                "letters, digits and _-+.,/@%",
                                shell_quote(folder), setting),
                    {}, Fault::usage);
}

}  // namespace

GemmNode::GemmNode(const PhaseContext& phase, const RunFolder& run, std::vector<int> node_cpus)
    : context(phase),
      config(*phase.config.gemm),
      journal(phase.journal),
      cpus(std::move(node_cpus)),
      site{phase.site.folder, node_variables(phase.cluster, phase.site)},
      logs_(run.of_rank(phase.cluster.rank())) {}

void GemmNode::prepare() {
  const LocalCache cache(context.config.cache);
  const ToolCache& tool = *cache.tool_of("deep_gemm");
  cache_dir = config.cache_dir.empty() ? tool.folder : config.cache_dir;
  require_plain(cache.root(), "cache.local");
  require_plain(cache_dir, "cache folder");
  for (const std::string& variable : tool.variables) site.variables[variable] = cache_dir;

  cache.prepare();
  make_folders(cache_dir, 0755);
  if (!context.config.cache.allow_other_writers) require_trusted(cache_dir);
  scratch = drafts_.of(tool);
  std::error_code unwritable;
  fs::create_directories(logs_, unwritable);
  if (::access(logs_.c_str(), W_OK) != 0) logs_ = scratch;
  for (const fs::path& file : fs::directory_iterator(logs_)) {
    if (file.filename().string().starts_with("gemm-")) fs::remove(file);  // an earlier run's
  }

  if (!config.python.empty()) {
    const std::optional<fs::path> chosen = find_program(config.python, site);
    if (!chosen) throw GemmFailure("python", fmt::format("gemm.python is {}, which cannot be run", config.python));
    python = find_python({*chosen}, site).value_or(PythonInstall());
    python.interpreter = *chosen;
  } else {
    python = find_python(context.config.job.command, site).value_or(PythonInstall{.interpreter = "python3"});
  }
  nvcc = find_nvcc(site);
}

bool GemmNode::attempt(const std::function<void()>& work) const {
  try {
    work();
    return true;
  } catch (const GemmFailure& failure) {
    journal.fail(failure.check, failure.what(), failure.fault, failure.excerpt);
  } catch (const UntrustedFolder& error) {
    journal.fail("folders", error.what());
  } catch (const std::system_error& error) {
    journal.fail("folders", error.what());
  }
  return false;
}

}  // namespace preheat
