#pragma once

#include <string>

#include "preheat/process/child.hpp"
#include "preheat/rehearsal/account.hpp"
#include "preheat/report/check.hpp"

namespace preheat {

/// Why one rank's job did not get through a pass.
struct Failure {
  Fault fault = Fault::own;
  std::string detail;
  std::string excerpt;
  bool gave_up_waiting = false;  ///< A consequence of the job's own timeout, so a peer that still runs may be stuck.
};

/// For a job that raised, ended badly or was refused. One that only lost its connection to a peer is a consequence.
/// `memory_kills` is how many processes the node's kernel has killed for memory since the job started.
Failure diagnose_crash(const Account& account, const std::optional<ExitStatus>& status, const std::string& log_tail,
                       int64_t memory_kills);

/// For a job that exited with 0 before it stepped, communicated or called a compiled function.
Failure diagnose_early_end(const Account& account, const std::string& log_tail);

/// For a job that runs PyTorch in a Python that has not loaded the agent.
Failure diagnose_missing_agent();

/// For a job that was still running at the limit. `dump` is what Python's faulthandler wrote, if it answered. One
/// that was waiting for a peer is a consequence.
Failure diagnose_overrun(const Account& account, const std::string& dump, const std::string& last_collective,
                         const std::string& limit);

}  // namespace preheat
