#pragma once

#include <string>

#include "preheat/cluster/cluster.hpp"
#include "preheat/process/environment.hpp"

namespace preheat {

/// What the launcher says about this process, which is known before MPI starts.
struct Launch {
  enum class Launcher { none, mpirun, srun };

  Launcher launcher = Launcher::none;
  int rank = 0;
  int world = 1;
  std::string run;        ///< The same on all ranks, and different in the next launch.
  bool connected = true;  ///< Whether the launcher offers MPI a way to find the other ranks.
};

Launch read_launch(const Environment& variables);

/// Throws UsageError if MPI would start, or has started (`mpi_world` > 0), each process as a world of its own.
void refuse_singletons(const Launch& launch, int mpi_world = 0);

/// Throws UsageError, on all ranks alike, if torchrun could not place a job's ranks as these are placed, or would show
/// them other GPUs. Collective.
void check_placement(const Cluster& cluster, const Environment& own_variables);

/// Whether a person is watching rank 0's output. mpirun gives every rank a terminal, so its own output is what counts.
bool output_is_terminal(const Launch& launch);

}  // namespace preheat
