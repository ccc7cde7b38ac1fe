#pragma once

#include "preheat/device/phase_context.hpp"
#include "preheat/report/run_folder.hpp"
#include "preheat/run/request.hpp"

namespace preheat {

/// What each phase does, and what one hands on to the next.
class Phases {
 public:
  Phases(const RunRequest& request, const PhaseContext& context, RunFolder folder)
      : request_(request), context_(context), folder_(std::move(folder)) {}

  /// Collective.
  void run(Phase phase);
  /// Collective. Lets go of all that needs MPI.
  void close();

 private:
  const RunRequest& request_;
  const PhaseContext& context_;
  RunFolder folder_;
};

}  // namespace preheat
