#include "preheat/rehearsal/rehearsed_job.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <fstream>
#include <thread>

#include "preheat/rehearsal/job_environment.hpp"

namespace preheat {
namespace {

constexpr size_t kLogLines = 16;
constexpr std::array<std::string_view, 3> kModeNames = {"record", "replay", "live"};

/// High among the real-time signals, where no trainer or library listens.
int stack_signal() { return SIGRTMAX - 3; }

int64_t memory_kills() {
  std::ifstream statistics("/proc/vmstat");
  std::string name;
  for (int64_t value = 0; statistics >> name >> value;) {
    if (name == "oom_kill") return value;
  }
  return 0;
}

/// A node need not be able to write to the run folder. Its logs then stay in the scratch folder.
fs::path writable_or(const fs::path& wanted, const fs::path& fallback) {
  return ::access(wanted.parent_path().c_str(), W_OK) == 0 ? wanted : fallback / wanted.filename();
}

}  // namespace

RehearsedJob::RehearsedJob(ChildSpec spec, const Pass& pass, const JobConfig& config, const fs::path& scratch,
                           const RunFolder& folder, int rank)
    : steps_(config.steps),
      files_(scratch / pass.name),
      log_path_(writable_or(folder.log(rank, pass.name), scratch)),
      memory_kills_before_(memory_kills()) {
  fs::create_directories(files_);
  log_ = open_file(log_path_, O_WRONLY | O_CREAT | O_TRUNC | O_APPEND);
  events_ = open_file(files_ / "events", O_RDONLY | O_CREAT);
  timeline_ = open_file(writable_or(folder.timeline(rank), scratch), O_WRONLY | O_CREAT | O_APPEND);

  Environment& variables = spec.site.variables;
  const std::string own_path = value_of(variables, "PYTHONPATH");
  variables["PYTHONPATH"] = agent_folder().string() + (own_path.empty() ? "" : ":" + own_path);
  variables["PREHEAT_REHEARSAL"] = pass.name;
  variables["PREHEAT_AGENT_MODE"] = kModeNames.at(static_cast<size_t>(pass.mode));
  variables["PREHEAT_AGENT_FOLDER"] = scratch;
  variables["PREHEAT_AGENT_STEPS"] = std::to_string(config.steps);
  variables["PREHEAT_AGENT_CALLS"] = std::to_string(config.calls);
  variables["PREHEAT_AGENT_TAPE_BUDGET"] = std::to_string(config.tape_budget);
  variables["PREHEAT_AGENT_COMPILE_MEMORY"] = std::to_string(config.compile_memory);
  variables["PREHEAT_AGENT_TRACKERS"] = config.trackers ? "on" : "off";
  if (!config.trackers) silence_trackers(variables, files_);
  variables["PREHEAT_AGENT_SIGNAL"] = std::to_string(stack_signal());
  spec.output = log_.get();
  child_.emplace(spec);
}

void RehearsedJob::read_events() {
  std::array<char, 65536> buffer;
  for (ssize_t count = 0; (count = ::read(events_.get(), buffer.data(), buffer.size())) > 0;) {
    unread_.append(buffer.data(), static_cast<size_t>(count));
  }
  const size_t whole = unread_.rfind('\n') + 1;
  for (size_t start = 0; start < whole;) {
    const size_t end = unread_.find('\n', start) + 1;
    const auto event = nlohmann::json::parse(std::string_view(unread_).substr(start, end - start), nullptr, false);
    if (event.is_discarded())
      throw std::runtime_error(
          fmt::format("the job's events in {} are cut short; is that disk full?", files_.string()));
    account_.apply(event);
    start = end;
  }
  if (whole > 0) std::ignore = ::write(timeline_.get(), unread_.data(), whole);
  unread_.erase(0, whole);
}

/// Nothing would stop such a job after its steps. The agent makes its stack file before any import.
bool RehearsedJob::runs_torch_unwatched() {
  if (account_.torch_loaded || !next_search_.passed()) return false;
  next_search_ = Deadline::after(Seconds(3));
  return std::ranges::any_of(child_->processes(), [&](pid_t process) {
    std::ifstream maps(fmt::format("/proc/{}/maps", process));
    for (std::string line; std::getline(maps, line);) {
      if (line.ends_with("/libtorch_python.so")) return !fs::exists(files_ / fmt::format("stack.{}", process));
    }
    return false;
  });
}

void RehearsedJob::poll() {
  if (!running_) return;
  const std::optional<ExitStatus> status = child_->status();
  read_events();  // after the status, so that a job that has ended has been heard out
  if (!status && runs_torch_unwatched()) {
    running_ = false;
    failure_ = diagnose_missing_agent();
    return;
  }
  const bool gave_up = !account_.error.empty() || !account_.refusal.empty();
  if (!status && !account_.paused && !gave_up) return;
  running_ = false;
  if (account_.paused) return;
  const std::string tail = read_last_lines(log_path_, kLogLines);
  if (gave_up || !status->success()) {
    failure_ = diagnose_crash(account_, status, tail, memory_kills() - memory_kills_before_);
  } else if (steps_ > 0 && !account_.training && !account_.called) {
    failure_ = diagnose_early_end(account_, tail);
  } else {
    left_early_ = account_.steps < steps_;
  }
}

void RehearsedJob::tell_paused(const std::vector<int>& ranks) const {
  if (running_) replace_file(files_ / "paused", fmt::to_string(fmt::join(ranks, " ")));
}

std::string RehearsedJob::ask_for_stack() const {
  const fs::path file = files_ / fmt::format("stack.{}", account_.python);
  if (!fs::exists(file) || !child_->signal(account_.python, stack_signal())) return {};
  std::string dump;
  for (const Deadline patience = Deadline::after(Seconds(2)); !patience.passed();) {
    std::this_thread::sleep_for(Seconds(0.1));
    std::string now = read_file(file);
    if (!now.empty() && now == dump) break;
    dump = std::move(now);
  }
  return dump;
}

void RehearsedJob::overrun(const std::string& limit) {
  poll();
  if (!running_) return;
  running_ = false;
  std::string last_collective;
  std::getline(std::ifstream(files_ / "collective"), last_collective);
  failure_ = diagnose_overrun(account_, ask_for_stack(), last_collective, limit);
}

void RehearsedJob::stop() {
  running_ = false;
  child_->stop();
  read_events();
}

}  // namespace preheat
