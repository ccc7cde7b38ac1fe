#include "preheat/rehearsal/diagnosis.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <csignal>
#include <fstream>
#include <sstream>

#include "preheat/report/folding.hpp"

namespace preheat {
namespace {

bool mentions(std::string_view text, std::initializer_list<std::string_view> phrases) {
  return std::ranges::any_of(phrases, [&](std::string_view phrase) { return text.find(phrase) != std::string::npos; });
}

std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

bool tells_of_timeout(const std::string& line) {
  return mentions(line, {"gloo", "Gloo", "DistStoreError", "NCCL"}) &&
         mentions(line, {"Timed out waiting", "Timed out after", "wait timeout after", "timeout caused pair closure",
                         "collective operation timeout"});
}

/// A reset connection counts only if it was one of PyTorch's own: a download can fail with the same words.
bool tells_of_lost_peer(const std::string& line) {
  return tells_of_timeout(line) || mentions(line, {"DistNetworkError", "DistStoreError", "ncclRemoteError"}) ||
         (mentions(line, {"gloo", "Gloo", "c10d", "TCPStore", "NCCL"}) &&
          mentions(line, {"closed by peer", "reset by peer", "Broken pipe", "Connection refused", "Timed out waiting",
                          "remote process exited", "Connection was likely closed", "Socket closed"}));
}

/// The setting to change, if the job failed for something that a rehearsal withholds. `text` is its last words.
std::string advice_for(const Account& account, const std::string& text) {
  if (!account.blocked_write.empty() || mentions(text, {"Read-only file system"})) {
    return fmt::format(
        "; the rehearsal may not write {}: list the folder in job.overlay to discard such writes, or in job.writable "
        "to keep them",
        account.blocked_write.empty() ? "there" : account.blocked_write);
  }
  if (mentions(text, {"KeyError: 'SLURM_"}))
    return "; for Slurm's rank variables outside Slurm, set job.launcher to srun";
  if (mentions(text, {"KeyError: 'OMPI_COMM_WORLD_"}))
    return "; for Open MPI's rank variables, set job.launcher to mpirun";
  return {};
}

struct Frame {
  std::string file;
  int line = 0;
  std::string function;
};

/// faulthandler lists the main thread last, and each thread's innermost frame first.
std::vector<Frame> main_thread_frames(const std::string& dump) {
  constexpr std::string_view kFile = "  File \"";
  constexpr std::string_view kLine = "\", line ";
  std::vector<Frame> frames;
  for (const std::string& text : lines_of(dump)) {
    if (mentions(text, {"(most recent call first)"})) frames.clear();
    const size_t file_end = text.rfind(kLine);
    if (!text.starts_with(kFile) || file_end == std::string::npos || file_end < kFile.size()) continue;
    Frame frame{.file = text.substr(kFile.size(), file_end - kFile.size()),
                .function = text.substr(text.rfind(' ') + 1)};
    std::from_chars(text.data() + file_end + kLine.size(), text.data() + text.size(), frame.line);
    frames.push_back(std::move(frame));
  }
  return frames;
}

std::string source_line(const Frame& frame) {
  std::ifstream file(frame.file);
  std::string text;
  for (int line = 0; line < frame.line; ++line) {
    if (!std::getline(file, text)) return {};
  }
  return text.erase(0, text.find_first_not_of(" \t"));
}

/// A wait for a peer happens in C++, so the innermost Python frame is the call that led there. The end of a backward
/// pass counts too, since that is where DDP waits, and so does the lock on a kernel that another rank is building.
bool waits_for_peer(const std::vector<Frame>& frames) {
  if (frames.empty()) return false;
  const Frame& innermost = frames.front();
  if (mentions(innermost.file,
               {"/torch/distributed/", "/preheat_agent/collectives", "/preheat_agent/works", "/filelock/"}))
    return true;
  if (innermost.function == "_engine_run_backward") return true;
  const size_t caller = mentions(innermost.file, {"/torch/_ops.py"}) && frames.size() > 1 ? 1 : 0;
  if (caller == 1 && mentions(frames[1].file, {"/torch/distributed/", "/preheat_agent/collectives"})) return true;
  const std::string source = source_line(frames[caller]);
  const bool own_wait = mentions(innermost.file, {"/threading.py", "/subprocess.py", "/multiprocessing/"});
  return !own_wait && mentions(source, {".wait()", "wait_tensor", "cuda.synchronize("});
}

}  // namespace

Failure diagnose_crash(const Account& account, const std::optional<ExitStatus>& status, const std::string& log_tail,
                       int64_t memory_kills) {
  if (!account.refusal.empty()) return {Fault::usage, account.refusal};
  if (!account.error.empty()) {
    return {tells_of_lost_peer(account.error) ? Fault::consequence : Fault::own,
            fmt::format("the job raised {}{}", account.error, advice_for(account, account.error)), account.traceback,
            tells_of_timeout(account.error)};
  }
  constexpr int kShellSignalBase = 128;
  const bool killed = status->signal == SIGKILL || status->code == kShellSignalBase + SIGKILL;
  if (killed && memory_kills > 0) return {Fault::own, "the job ran out of memory, and the kernel killed it", log_tail};
  const std::vector<std::string> lines = lines_of(log_tail);
  const bool lost_peer = !killed && std::ranges::any_of(lines, tells_of_lost_peer);
  return {lost_peer ? Fault::consequence : Fault::own,
          fmt::format("the job {}{}", status->describe(), advice_for(account, log_tail)), log_tail,
          lost_peer && std::ranges::any_of(lines, tells_of_timeout)};
}

Failure diagnose_early_end(const Account& account, const std::string& log_tail) {
  std::string_view cause = "it called no compiled function either; check that it has work left to do";
  if (!account.torch_loaded) cause = "it never imported torch";
  if (account.python == 0) cause = "it started no Python, or one that ignores PYTHONPATH or had it replaced";
  return {Fault::own, fmt::format("the job ended before its first optimizer step: {}", cause), log_tail};
}

Failure diagnose_missing_agent() {
  return {Fault::own,
          "the job's Python ignores PYTHONPATH or had it replaced, so it cannot be rehearsed; drop -I and -E, "
          "and in a wrapper write PYTHONPATH=FOLDER:$PYTHONPATH"};
}

Failure diagnose_overrun(const Account& account, const std::string& dump, const std::string& last_collective,
                         const std::string& limit) {
  constexpr size_t kMostFrames = 12;
  const std::vector<Frame> frames = main_thread_frames(dump);
  Failure failure{.fault = waits_for_peer(frames) ? Fault::consequence : Fault::timeout};
  const std::string where = frames.empty()
                                ? ""
                                : fmt::format(" in {} ({}:{})", frames.front().function,
                                              fs::path(frames.front().file).filename().string(), frames.front().line);
  failure.detail = fmt::format("the job was still running{} at {}, after {}; last collective: {}", where, limit,
                               counted(account.steps, "step"), last_collective.empty() ? "none" : last_collective);
  if (account.called && account.steps == 0 && !account.has_optimizer && failure.fault == Fault::timeout) {
    failure.detail += "; to end a job that never steps, set job.calls";
  }
  if (frames.empty()) {
    failure.excerpt = account.python == 0 ? "No Python stack: the job has started no Python that honours PYTHONPATH."
                                          : "No Python stack: the process does not answer, so it may be stopped.";
    return failure;
  }
  failure.excerpt = "Python stack (most recent call last):";
  for (size_t i = std::min(frames.size(), kMostFrames); i-- > 0;) {
    const Frame& frame = frames[i];
    failure.excerpt += fmt::format("\n  File \"{}\", line {}, in {}", frame.file, frame.line, frame.function);
    if (const std::string source = source_line(frame); !source.empty()) failure.excerpt += "\n    " + source;
  }
  return failure;
}

}  // namespace preheat
