#pragma once

#include <functional>
#include <string>
#include <vector>

#include "preheat/cache/drafts.hpp"
#include "preheat/cache/python_install.hpp"
#include "preheat/device/phase_context.hpp"
#include "preheat/report/run_folder.hpp"

namespace preheat {

/// What a node's first rank works with in the gemm phase.
class GemmNode {
 public:
  /// Touches no disk. `cpus` are those of all the node's ranks.
  GemmNode(const PhaseContext& phase, const RunFolder& run, std::vector<int> node_cpus);

  /// Finds Python and nvcc, and makes the folders. Throws GemmFailure.
  void prepare();

  /// Runs `work`, and returns whether it went well. If it did not, the journal says why.
  bool attempt(const std::function<void()>& work) const;

  /// The file for the output of one step.
  fs::path log(const std::string& step) const { return logs_ / ("gemm-" + step + ".log"); }

  const PhaseContext& context;
  const GemmConfig& config;
  Journal& journal;
  std::vector<int> cpus;
  JobSite site;        ///< The job's folder and variables, as this node has them.
  fs::path cache_dir;  ///< DeepGEMM's real cache.
  fs::path scratch;    ///< Private. It goes with this object or, after a kill, in the next run.
  PythonInstall python;
  fs::path nvcc;  ///< The one that DeepGEMM would run. It may not exist.

 private:
  fs::path logs_;  ///< The rank's part of the run folder or, if that cannot be written, `scratch`.
  Drafts drafts_;
};

}  // namespace preheat
