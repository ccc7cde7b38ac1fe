// Runs one command for a rank, and sees to it that nothing the command started outlives the rank, the command or the
// keeper itself. It ends as the command did. See preheat/process/keeper_protocol.hpp for its input.
#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "preheat/process/ancestry.hpp"
#include "preheat/process/keeper_protocol.hpp"

namespace {

using namespace preheat::keeper;

struct Orders {
  std::string sandbox;
  std::string folder;
  std::vector<int> cpus;
  std::vector<char*> variables;
  std::vector<char*> command;
};

[[noreturn]] void fail(const std::string& action) {
  std::fprintf(stderr, "preheat: cannot %s: %s\n", action.c_str(), std::strerror(errno));
  ::_exit(kCannotStart);
}

Orders parse_orders(std::string& text) {
  Orders orders;
  for (char* item = text.data(); item < text.data() + text.size(); item += std::strlen(item) + 1) {
    if (*item == kSandbox) orders.sandbox = item + 1;
    if (*item == kFolder) orders.folder = item + 1;
    if (*item == kCpu) orders.cpus.push_back(std::stoi(item + 1));
    if (*item == kVariable) orders.variables.push_back(item + 1);
    if (*item == kWord) orders.command.push_back(item + 1);
  }
  orders.variables.push_back(nullptr);
  orders.command.push_back(nullptr);
  return orders;
}

std::string read_orders() {
  std::string text(static_cast<size_t>(::lseek(kOrders, 0, SEEK_END)), '\0');
  if (::pread(kOrders, text.data(), text.size(), 0) != std::ssize(text)) fail("read the keeper's orders");
  ::close(kOrders);
  return text;
}

/// Root's sandbox has no user namespace of its own, and a process cannot join the one that it is in.
void join_sandbox(const std::string& holder) {
  const int user = ::open(("/proc/" + holder + "/ns/user").c_str(), O_RDONLY | O_CLOEXEC);
  const int mounts = ::open(("/proc/" + holder + "/ns/mnt").c_str(), O_RDONLY | O_CLOEXEC);
  struct stat theirs{};
  struct stat ours{};
  if (mounts < 0 || ::fstat(user, &theirs) != 0 || ::stat("/proc/self/ns/user", &ours) != 0) fail("find the sandbox");
  if (theirs.st_ino != ours.st_ino && ::setns(user, CLONE_NEWUSER) != 0) fail("enter the sandbox");
  if (::setns(mounts, CLONE_NEWNS) != 0) fail("enter the sandbox");
}

void use_cpus(const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  const size_t bytes = CPU_ALLOC_SIZE(cpus.back() + 1);
  cpu_set_t* set = CPU_ALLOC(cpus.back() + 1);
  CPU_ZERO_S(bytes, set);
  for (const int cpu : cpus) CPU_SET_S(cpu, bytes, set);
  ::sched_setaffinity(0, bytes, set);
}

[[noreturn]] void become_command(Orders& orders, int tripwire) {
  ::setpgid(0, 0);
  // Even a keeper that gets SIGKILL takes the command along: when its end of this pipe closes, the kernel kills
  // the command's process group.
  ::fcntl(tripwire, F_SETFD, 0);
  ::fcntl(tripwire, F_SETSIG, SIGKILL);
  ::fcntl(tripwire, F_SETOWN, -::getpid());
  ::fcntl(tripwire, F_SETFL, O_ASYNC);
  if (!orders.sandbox.empty()) join_sandbox(orders.sandbox);
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::chdir(orders.folder.c_str()) != 0) fail("enter the job's folder " + orders.folder);
  use_cpus(orders.cpus);
  sigset_t none;
  sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  environ = orders.variables.data();  // so that the command is looked for on the job's PATH
  ::execvp(orders.command.front(), orders.command.data());
  fail(std::string("run ") + orders.command.front());
}

/// The command's wait status, or nothing if the rank went first or the keeper was told to end.
std::optional<int> wait_for(pid_t command, int signals) {
  for (;;) {
    std::array<pollfd, 2> sources = {{{kLifeline, POLLIN, 0}, {signals, POLLIN, 0}}};
    if (::poll(sources.data(), sources.size(), -1) <= 0) continue;
    signalfd_siginfo signal{};
    if (sources[0].revents != 0 || ::read(signals, &signal, sizeof signal) < 0 || signal.ssi_signo != SIGCHLD)
      return {};
    int status = 0;
    for (pid_t ended = 0; (ended = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended == command) return status;
    }
  }
}

void kill_children() {
  DIR* processes = ::opendir("/proc");
  if (processes == nullptr) fail("list /proc");
  while (const dirent* entry = ::readdir(processes)) {
    const auto process = static_cast<pid_t>(std::strtol(entry->d_name, nullptr, 10));
    if (process > 0 && preheat::parent_of(process) == ::getpid()) ::kill(process, SIGKILL);
  }
  ::closedir(processes);
}

/// The children of a child that dies become the keeper's, so each round reaches one generation further.
void kill_descendants() {
  for (;;) {
    pid_t ended = 0;
    while ((ended = ::waitpid(-1, nullptr, WNOHANG)) > 0) {
    }
    if (ended < 0) return;
    kill_children();
    ::waitpid(-1, nullptr, 0);
  }
}

[[noreturn]] void end_like(int status) {
  if (WIFEXITED(status)) ::_exit(WEXITSTATUS(status));
  const rlimit no_core{};
  ::setrlimit(RLIMIT_CORE, &no_core);
  sigset_t none;
  sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  ::raise(WTERMSIG(status));
  ::_exit(kCannotStart);
}

}  // namespace

int main() {
  std::string text = read_orders();
  Orders orders = parse_orders(text);
  ::fcntl(kLifeline, F_SETFD, FD_CLOEXEC);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  sigset_t watched;
  sigemptyset(&watched);
  for (const int signal : {SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGUSR1}) sigaddset(&watched, signal);
  ::sigprocmask(SIG_BLOCK, &watched, nullptr);
  const int signals = ::signalfd(-1, &watched, SFD_CLOEXEC);
  std::array<int, 2> tripwire{};
  if (signals < 0 || ::pipe2(tripwire.data(), O_CLOEXEC) != 0) fail("set up the keeper");

  const pid_t command = ::fork();
  if (command < 0) fail("start a process");
  if (command == 0) become_command(orders, tripwire[0]);
  ::close(tripwire[0]);
  const std::optional<int> status = wait_for(command, signals);
  kill_descendants();
  end_like(status.value_or(W_EXITCODE(0, SIGTERM)));
}
