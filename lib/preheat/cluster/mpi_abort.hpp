#pragma once

#include <functional>

namespace preheat {

/// Sets what to do just before the MPI library ends this process; empty for nothing. Open MPI does that when a peer's
/// connection breaks, whatever the error handlers say, and a rank that died so would look like the one that it lost.
/// `action` runs inside an MPI call, on whichever thread made it, and must not call MPI.
void before_mpi_abort(std::function<void()> action);

}  // namespace preheat
