#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "preheat/files/files.hpp"
#include "preheat/process/environment.hpp"

namespace preheat {

struct ChildSpec {
  std::vector<std::string> command;  ///< Looked for on the PATH of `site`.
  JobSite site;
  int output = -1;        ///< A descriptor for its standard output and error; -1 discards them.
  pid_t sandbox = 0;      ///< A Sandbox's holder; 0 for none.
  std::vector<int> cpus;  ///< Ascending; empty for those of this process.
};

/// How a process ended.
struct ExitStatus {
  int code = 0;
  int signal = 0;  ///< 0 if it exited by itself.

  bool success() const { return code == 0 && signal == 0; }
  /// "exited with status 3" or "was killed by SIGSEGV".
  std::string describe() const;
};

/// A command and all that it starts. They end when the command does, when this object goes, or when this process
/// dies, however it dies.
class Child {
 public:
  explicit Child(const ChildSpec& spec);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() { stop(); }

  /// Nothing while it runs. Never waits.
  std::optional<ExitStatus> status();
  /// The command and all that it has started.
  std::vector<pid_t> processes() const;
  /// Signals one of the command's processes. Returns false if it is gone, whoever may have its id by now.
  bool signal(pid_t process, int number) const;
  /// Kills whatever is left, and returns once it is gone.
  void stop();

 private:
  void reap(int options);

  Descriptor lifeline_;
  pid_t keeper_ = 0;
  std::optional<ExitStatus> status_;
};

}  // namespace preheat
