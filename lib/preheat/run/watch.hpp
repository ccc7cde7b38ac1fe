#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "preheat/cluster/control.hpp"
#include "preheat/cluster/launch.hpp"
#include "preheat/config/timeouts.hpp"
#include "preheat/process/witness.hpp"
#include "preheat/report/journal.hpp"
#include "preheat/report/run_folder.hpp"

namespace preheat {

class Conclusion;

/// The thread that sees to it that a run ends, and ends with a verdict, whatever the main thread is stuck in.
///
/// Every rank sends its journal's events, heartbeats among them, to rank 0. When a rank falls silent, gives up, is
/// signalled or overruns its phase, rank 0 tells all to stop, collects their last words, writes the verdict and hands
/// out the exit code. A run that ends so is not unwound, since pending MPI operations still own their buffers: this
/// thread ends the process.
class Watch {
 public:
  /// Begins the journal and the setup phase. To be made before MPI starts, which can hang.
  Watch(Launch launch, RunFolder folder, Journal& journal, const Timeouts& timeouts);
  ~Watch();

  /// Collective. From here on, rank 0 hears the others without the run folder.
  void connect(const Communicator& world);
  void set_timeouts(const Timeouts& timeouts);
  void begin_phase(Phase phase);

  /// For a rank that is through with its phases, in step with all others. Returns the exit code once the verdict is
  /// out and MPI is finalised.
  int finish();
  /// For a rank that cannot go on, and has said why in its journal.
  [[noreturn]] void abandon();

 private:
  void prepare_for_mpi_abort();
  void watch();
  void notice_freeze();
  void notice_traffic();
  void notice_signal();
  void beat();
  void follow();
  void lead();
  void obey(const std::string& order);
  void overrun();
  void end(Ending ending, const std::string& signal = {});
  [[noreturn]] void leave(int exit_code);

  const Launch launch_;
  const RunFolder folder_;
  Journal& journal_;
  std::optional<Witness> witness_;
  std::unique_ptr<Conclusion> conclusion_;  ///< On rank 0.

  std::mutex mutex_;
  std::condition_variable changed_;
  Timeouts timeouts_;
  std::optional<Communicator> world_;
  std::unique_ptr<ControlChannel> control_;
  Deadline phase_deadline_ = Deadline::after({});
  Deadline next_beat_ = Deadline::after({});
  Deadline::Clock::time_point lead_heard_;
  Deadline in_touch_until_ = Deadline::after({});
  std::optional<Deadline> leave_at_;
  Deadline::Clock::time_point last_tick_ = Deadline::Clock::now();
  int64_t waits_seen_ = 0;
  int64_t beats_ = 0;
  int64_t lead_beats_ = 0;
  Ending ending_ = Ending::none;
  std::optional<int> exit_code_;  ///< Set when the main thread may finalise MPI.
  bool done_ = false;
  std::thread thread_;
};

}  // namespace preheat
