#pragma once

#include <optional>
#include <string>
#include <vector>

#include "preheat/cluster/waits.hpp"
#include "preheat/config/job.hpp"
#include "preheat/process/child.hpp"
#include "preheat/rehearsal/account.hpp"
#include "preheat/rehearsal/diagnosis.hpp"
#include "preheat/report/run_folder.hpp"

namespace preheat {

/// How the agent treats the job.
enum class AgentMode {
  record,  ///< Eager, with real communication, which is taped.
  replay,  ///< Compiled, with receives answered from the tape.
  live,    ///< Compiled, with real communication.
};

struct Pass {
  std::string name;  ///< Unique in a run. It names the log.
  AgentMode mode = AgentMode::live;
};

/// One rank's copy of the user's job during one pass, with the agent inside it.
class RehearsedJob {
 public:
  /// `scratch` is the rank's own folder, which the job can write to and which lasts through all passes.
  RehearsedJob(ChildSpec spec, const Pass& pass, const JobConfig& config, const fs::path& scratch,
               const RunFolder& folder, int rank);

  /// Takes in the agent's new events, copies them to the timeline, and looks whether the job has ended.
  void poll();
  bool running() const { return running_; }
  const std::optional<Failure>& failure() const { return failure_; }
  const Account& account() const { return account_; }
  /// Whether it exited with 0 before all its steps: no fault, unless its peers still needed it.
  bool left_early() const { return left_early_; }

  /// Tells the agent which ranks have paused, so that it can pause too if it waits for one of them.
  void tell_paused(const std::vector<int>& ranks) const;

  /// Fails a job that is still running, with its Python stack. `limit` names what it has outlasted.
  void overrun(const std::string& limit);
  /// Ends the job and all that it started.
  void stop();

 private:
  void read_events();
  bool runs_torch_unwatched();
  std::string ask_for_stack() const;

  int64_t steps_;
  fs::path files_;
  fs::path log_path_;
  Descriptor log_;
  Descriptor events_;
  Descriptor timeline_;
  std::string unread_;
  int64_t memory_kills_before_;
  std::optional<Child> child_;
  Account account_;
  Deadline next_search_ = Deadline::after(Seconds(3));
  bool running_ = true;
  bool left_early_ = false;
  std::optional<Failure> failure_;
};

}  // namespace preheat
