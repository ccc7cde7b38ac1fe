#include "preheat/process/child.hpp"

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <map>

#include "preheat/files/installation.hpp"
#include "preheat/process/ancestry.hpp"
#include "preheat/process/keeper_protocol.hpp"
#include "preheat/process/spawn.hpp"

namespace preheat {
namespace {

/// The orders go through a file, so that the user's variables cannot change how the keeper itself loads.
Descriptor write_orders(const ChildSpec& spec) {
  std::string text;
  const auto add = [&](char kind, const std::string& value) { text += kind + value + '\0'; };
  if (spec.sandbox != 0) add(keeper::kSandbox, std::to_string(spec.sandbox));
  add(keeper::kFolder, spec.site.folder);
  for (const int cpu : spec.cpus) add(keeper::kCpu, std::to_string(cpu));
  for (const auto& [name, value] : spec.site.variables) add(keeper::kVariable, name + "=" + value);
  for (const std::string& word : spec.command) add(keeper::kWord, word);

  const fs::path name = "the keeper's orders";
  Descriptor file(::memfd_create("orders", MFD_CLOEXEC));
  if (!file) throw_errno("create", name);
  write_all(file, text, name);
  return file;
}

}  // namespace

std::string ExitStatus::describe() const {
  if (signal == 0) return fmt::format("exited with status {}", code);
  static const std::map<int, std::string_view> names = {
      {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGHUP, "SIGHUP"},  {SIGILL, "SIGILL"},
      {SIGINT, "SIGINT"},   {SIGKILL, "SIGKILL"}, {SIGSEGV, "SIGSEGV"}, {SIGTERM, "SIGTERM"}};
  return names.contains(signal) ? fmt::format("was killed by {}", names.at(signal))
                                : fmt::format("was killed by signal {}", signal);
}

Child::Child(const ChildSpec& spec) {
  if (spec.command.empty()) throw std::invalid_argument("a child needs a command");
  Pipe pipe;
  const Descriptor orders = write_orders(spec);
  static_assert(keeper::kLifeline == 3 && keeper::kOrders == 4);
  keeper_ = spawn(installed_path("libexec/preheat/preheat-keeper"), {}, {},
                  {-1, spec.output, spec.output, pipe.read_end.get(), orders.get()});
  lifeline_ = std::move(pipe.write_end);
}

std::optional<ExitStatus> Child::status() {
  reap(WNOHANG);
  return status_;
}

std::vector<pid_t> Child::processes() const {
  std::multimap<pid_t, pid_t> children;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc")) {
    const auto process = static_cast<pid_t>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
    if (process > 0) children.emplace(parent_of(process), process);
  }
  std::vector<pid_t> family = {keeper_};
  for (size_t i = 0; i < family.size() && !status_; ++i) {
    for (auto child = children.extract(family[i]); child; child = children.extract(family[i]))
      family.push_back(child.mapped());
  }
  return {family.begin() + 1, family.end()};
}

bool Child::signal(pid_t process, int number) const {
  return std::ranges::count(processes(), process) > 0 && ::kill(process, number) == 0;
}

void Child::stop() {
  lifeline_.close();
  if (!status_) ::kill(keeper_, SIGCONT);  // somebody may have stopped it
  reap(0);
}

void Child::reap(int options) {
  while (!status_) {
    int status = 0;
    const pid_t ended = ::waitpid(keeper_, &status, options);
    if (ended == 0) return;
    if (ended < 0 && errno == EINTR) continue;
    if (ended < 0) {
      status_ = {.code = keeper::kCannotStart};
    } else {
      status_ = WIFEXITED(status) ? ExitStatus{.code = WEXITSTATUS(status)} : ExitStatus{.signal = WTERMSIG(status)};
    }
  }
}

}  // namespace preheat
