#include "preheat/run/watch.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

#include <csignal>

#include "preheat/cluster/mpi_abort.hpp"
#include "preheat/report/judge.hpp"
#include "preheat/report/names.hpp"
#include "preheat/run/conclusion.hpp"

namespace preheat {
namespace {

constexpr Seconds kTick(0.02);
constexpr Seconds kClosingTick(0.002);
/// A phase may keep its own limit, to say more about what overran it. This is its time to do so.
constexpr Seconds kOverrunGrace(5);
/// Waits end well after the watch has acted: they are the last resort.
constexpr Seconds kWaitGrace(60);
constexpr Seconds kSignalPatience(4);
constexpr Seconds kUnconnectedStay(3);
constexpr Seconds kFinalizePatience(10);
/// Lets every rank get the order to leave before any leaves, since a broken connection makes MPI abort noisily.
constexpr Seconds kLinger(0.1);
/// A rank that has dealt with its peers this recently is held up by them, or by the network, rather than stuck.
constexpr Seconds kRecently(1);

// srun passes USR1 on to its tasks, whereas it answers TERM by killing them.
constexpr std::array<std::pair<int, const char*>, 4> kEndingSignals = {
    {{SIGTERM, "SIGTERM"}, {SIGINT, "SIGINT"}, {SIGHUP, "SIGHUP"}, {SIGUSR1, "SIGUSR1"}}};

std::atomic<int> pending_signal = 0;

Seconds beat_interval(const Timeouts& timeouts) { return std::min(timeouts.heartbeat / 6, Seconds(5)); }

}  // namespace

Watch::Watch(Launch launch, RunFolder folder, Journal& journal, const Timeouts& timeouts)
    : launch_(std::move(launch)), folder_(std::move(folder)), journal_(journal), timeouts_(timeouts) {
  for (const auto& signal : kEndingSignals) std::signal(signal.first, [](int number) { pending_signal = number; });
  std::signal(SIGPIPE, SIG_IGN);  // a verdict must be written even if nobody reads the screen any more
  journal_.write({{"event", "start"},
                  {"run", launch_.run},
                  {"rank", launch_.rank},
                  {"world", launch_.world},
                  {"host", host_name()},
                  {"pid", ::getpid()},
                  {"heartbeat_limit", timeouts_.heartbeat.count()}});
  begin_phase(Phase::setup);
  try {
    outdate_earlier_run(folder_, launch_.rank, launch_.world);
    journal_.keep_in(folder_.journal(launch_.rank));
    witness_.emplace(folder_.journal(launch_.rank));
  } catch (const std::exception& error) {
    if (launch_.rank == 0) {
      journal_.fail("run folder", fmt::format("{}; choose another folder with --out", error.what()), Fault::usage);
    } else {
      journal_.warn("run folder", fmt::format("this rank keeps no journal: {}", error.what()));
    }
  }
  if (launch_.rank == 0) conclusion_ = std::make_unique<Conclusion>(launch_, folder_);
  prepare_for_mpi_abort();
  thread_ = std::thread(&Watch::watch, this);
}

Watch::~Watch() {
  {
    const std::scoped_lock lock(mutex_);
    done_ = true;
  }
  thread_.join();
  before_mpi_abort(nullptr);
  if (witness_) witness_->dismiss();
}

void Watch::connect(const Communicator& world) {
  journal_.write({{"event", "joined"}});
  world.waits().set_deadline(Deadline::after(timeouts_.of(Phase::setup) + kWaitGrace));
  auto control = std::make_unique<ControlChannel>(world);
  const std::scoped_lock lock(mutex_);
  world_ = world;
  control_ = std::move(control);
  lead_heard_ = Deadline::Clock::now();
  if (conclusion_) conclusion_->expect_all();
}

void Watch::set_timeouts(const Timeouts& timeouts) {
  const std::scoped_lock lock(mutex_);
  timeouts_ = timeouts;
  prepare_for_mpi_abort();
  next_beat_ = Deadline::after({});
}

void Watch::begin_phase(Phase phase) {
  const std::scoped_lock lock(mutex_);
  journal_.write({{"event", "phase"}, {"phase", name(phase)}});
  phase_deadline_ = Deadline::after(timeouts_.of(phase) + (phase == Phase::compile ? kOverrunGrace : Seconds()));
  if (world_) world_->waits().set_deadline(Deadline::after(timeouts_.of(phase) + kWaitGrace));
}

int Watch::finish() {
  std::unique_lock lock(mutex_);
  notice_signal();
  end(Ending::finished);
  changed_.wait(lock, [&] { return exit_code_.has_value(); });
  lock.unlock();
  MPI_Finalize();
  return *exit_code_;
}

void Watch::abandon() {
  std::unique_lock lock(mutex_);
  notice_signal();
  end(Ending::stopped);
  for (;;) changed_.wait(lock);
}

/// The launcher kills every rank when one aborts. So the abort is held back until all that live have had a heartbeat,
/// which sets them apart from the rank that was lost. The action must not lock the mutex, which its thread may hold.
void Watch::prepare_for_mpi_abort() {
  before_mpi_abort([this, hold = beat_interval(timeouts_) + Seconds(0.5)] {
    if (journal_.record().ending == Ending::none) {
      journal_.fail("communication", "MPI gave up, as it does when a peer's connection breaks", Fault::consequence);
      journal_.write({{"event", "end"}, {"ending", name(Ending::stopped)}});
    }
    std::error_code error;
    for (const Deadline until = Deadline::after(hold); !until.passed(); std::this_thread::sleep_for(kTick)) {
      if (pending_signal != 0 || fs::exists(folder_.report(), error)) return;
    }
  });
}

void Watch::watch() {
  std::unique_lock lock(mutex_);
  while (!done_) {
    notice_signal();
    if (!exit_code_) {
      notice_freeze();
      notice_traffic();
      beat();
      if (!control_ && phase_deadline_.passed()) overrun();
      conclusion_ ? lead() : follow();
    }
    if (leave_at_ && leave_at_->passed()) leave(exit_code_.value_or(launch_.connected ? kExitLost : kExitUsage));
    // Not a timed wait on the condition: some builds of libstdc++ measure that by the wall clock, which can jump.
    const Seconds pause = ending_ == Ending::none ? kTick : kClosingTick;
    lock.unlock();
    std::this_thread::sleep_for(pause);
    lock.lock();
  }
}

/// A process that was stopped must not take its own deafness for the silence of the others. Silence is judged as of
/// the time taken here, since a stop can also fall later in the tick.
void Watch::notice_freeze() {
  const auto now = Deadline::Clock::now();
  const Seconds gap = now - std::exchange(last_tick_, now);
  if (gap < beat_interval(timeouts_) + Seconds(0.5)) return;
  lead_heard_ = Deadline::Clock::now();
  if (conclusion_ && control_) conclusion_->expect_all();
  if (gap > timeouts_.heartbeat - beat_interval(timeouts_)) {
    journal_.write({{"event", "frozen"}, {"seconds", gap.count()}});
  }
}

void Watch::notice_traffic() {
  if (!world_) return;
  const int64_t completed = world_->waits().completed();
  if (std::exchange(waits_seen_, completed) != completed || world_->waits().waiting()) {
    in_touch_until_ = Deadline::after(std::min(kRecently, timeouts_.of(journal_.phase()) / 2));
  }
}

void Watch::notice_signal() {
  const int pending = pending_signal.exchange(0);
  for (const auto& [signal, signal_name] : kEndingSignals) {
    if (signal != pending) continue;
    end(Ending::signalled, signal_name);
    if (!leave_at_ || leave_at_->left() > kSignalPatience) leave_at_ = Deadline::after(kSignalPatience);
  }
}

void Watch::beat() {
  if (!next_beat_.passed()) return;
  next_beat_ = Deadline::after(beat_interval(timeouts_));
  journal_.write({{"event", "beat"}, {"beat", ++beats_}, {"waits", world_ ? world_->waits().completed() : 0}});
  if (!conclusion_ || !control_) return;
  for (int rank = 1; rank < launch_.world; ++rank) control_->post(rank, fmt::format("beat {}", beats_));
}

void Watch::follow() {
  if (!control_) {
    if (ending_ != Ending::none && !leave_at_) leave_at_ = Deadline::after(kUnconnectedStay);
    return;
  }
  for (const ControlChannel::Message& message : control_->collect()) {
    lead_heard_ = Deadline::Clock::now();
    obey(message.bytes);
  }
  if (exit_code_) return;
  if (last_tick_ - lead_heard_ > timeouts_.heartbeat && !leave_at_) {
    journal_.write({{"event", "silent"}, {"rank", 0}, {"last_beat", lead_beats_}});
    end(Ending::stopped);
    if (launch_.rank == 1) Conclusion::announce_lost_lead(folder_);
    // If it is this rank that is cut off, rank 0 needs the time to say so before the launcher ends everything.
    leave_at_ = Deadline::after(beat_interval(timeouts_) + Conclusion::patience(timeouts_) + Seconds(1));
  }
  if (std::string events = journal_.take_outbox(); !events.empty()) control_->post(0, std::move(events));
}

void Watch::lead() {
  const auto order_all = [&](const std::string& order) {
    for (int rank = 1; control_ && rank < launch_.world; ++rank) control_->post(rank, order);
  };
  if (control_) {
    for (const ControlChannel::Message& message : control_->collect()) conclusion_->hear(message.peer, message.bytes);
    for (const auto& [rank, last_beat] : conclusion_->newly_silent(timeouts_, last_tick_)) {
      journal_.write({{"event", "silent"}, {"rank", rank}, {"last_beat", last_beat}});
    }
  }
  conclusion_->hear(0, journal_.take_outbox());

  const bool overdue = phase_deadline_.passed();
  if (!conclusion_->stopping() && (overdue || conclusion_->troubled())) {
    const std::string order = overdue ? "overdue" : "stop";
    order_all(order);
    obey(order);
    conclusion_->begin_stop(timeouts_);
    conclusion_->hear(0, journal_.take_outbox());
  }
  const std::optional<int> exit_code = conclusion_->conclude_if_ready();
  if (!exit_code) return;

  const std::string order = fmt::format("{} {}", conclusion_->stopping() ? "leave" : "finalize", *exit_code);
  order_all(order);
  for (const Deadline patience = Deadline::after(Seconds(0.5)); control_ && !patience.passed();) {
    control_->collect();
    if (control_->flushed()) break;
    std::this_thread::sleep_for(kClosingTick);
  }
  obey(order);
}

void Watch::obey(const std::string& order) {
  const size_t space = order.find(' ');
  const std::string verb = order.substr(0, space);
  const int64_t number = space == std::string::npos ? 0 : std::stoll(order.substr(space + 1));
  if (verb == "beat") lead_beats_ = number;
  if (verb == "overdue") overrun();
  if (verb == "stop") end(Ending::stopped);
  if (verb == "leave") {
    std::this_thread::sleep_for(kLinger);
    leave(static_cast<int>(number));
  }
  if (verb == "finalize") {
    exit_code_ = static_cast<int>(number);
    leave_at_ = Deadline::after(kFinalizePatience);
    changed_.notify_all();
  }
}

void Watch::overrun() {
  if (ending_ != Ending::none) return;
  const RankRecord record = journal_.record();
  const std::string limit =
      fmt::format("timeouts.{} ({:g} s)", name(record.phase()), timeouts_.of(record.phase()).count());
  if (!control_) {
    journal_.fail("time limit", "still waiting in MPI_Init for the other ranks after " + limit, Fault::consequence);
  } else if (!in_touch_until_.passed()) {
    journal_.fail("time limit", "still waiting for other ranks after " + limit, Fault::consequence);
  } else {
    const std::string doing = record.activity.empty() ? "" : fmt::format(" ({})", record.activity);
    journal_.fail("time limit", fmt::format("still busy{} after {}", doing, limit), Fault::timeout);
  }
  end(Ending::stopped);
}

void Watch::end(Ending ending, const std::string& signal) {
  if (ending_ != Ending::none) return;
  ending_ = ending;
  journal_.write({{"event", "end"}, {"ending", name(ending)}, {"signal", signal}});
}

void Watch::leave(int exit_code) {
  if (witness_) witness_->dismiss();
  ::_exit(exit_code);
}

}  // namespace preheat
