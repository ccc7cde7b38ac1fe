#pragma once

#include <string>

#include "preheat/cache/local_cache.hpp"
#include "preheat/cluster/cluster.hpp"
#include "preheat/config/job.hpp"
#include "preheat/files/files.hpp"
#include "preheat/process/environment.hpp"
#include "preheat/report/run_folder.hpp"

namespace preheat {

/// The variables that cache keys depend on, which the job must therefore share with its rehearsal. Collective, and
/// the same on every rank. The user's own values stand, except where they would point a compiler at another cache.
Environment shared_variables(const Cluster& cluster, const JobSite& site, const LocalCache& cache);

/// env.sh, for any POSIX shell.
std::string render_env_script(const Environment& shared, const RunFolder& folder);

/// The folder that puts the agent into a Python that has it on PYTHONPATH.
fs::path agent_folder();

/// The site's variables without those that belong to the launcher or to rank 0's node.
Environment portable_variables(const JobSite& site);

/// Where the ranks of one pass meet. It keeps the port from other uses for as long as it lives.
class Rendezvous {
 public:
  /// Collective.
  explicit Rendezvous(const Cluster& cluster);

  /// What torchrun would give this rank's process.
  Environment variables() const { return variables_; }

 private:
  Descriptor reservation_;
  Environment variables_;
};

/// Rank 0's variables as this node would have them in the job: without the launcher's, and with this node's own name
/// and GPUs.
Environment node_variables(const Cluster& cluster, const JobSite& site);

/// The variables by which mpirun or srun would tell this rank its place. `automatic` gives those of each launcher that
/// the site is under. None of them lets the job join Preheat's own MPI job.
Environment launcher_variables(const Cluster& cluster, const JobSite& site, Launcher launcher);

/// Switches experiment trackers off. Those that have no such switch are made to log into `scratch`.
void silence_trackers(Environment& variables, const fs::path& scratch);

/// Lowers the number of Inductor's compile workers, if those of all the node's ranks would not fit in its free memory.
/// No cache key holds that number.
void bound_compile_workers(Environment& variables, const Cluster& cluster, int64_t bytes_each);

}  // namespace preheat
