#include "preheat/process/witness.hpp"

#include <fcntl.h>
#include <sys/wait.h>

#include <csignal>

#include "preheat/files/installation.hpp"
#include "preheat/process/spawn.hpp"

namespace preheat {

Witness::Witness(const fs::path& journal) {
  Pipe pipe;
  const Descriptor file = open_file(journal, O_WRONLY | O_APPEND);
  pid_ = spawn(installed_path("libexec/preheat/preheat-witness"), {}, {}, {pipe.read_end.get(), file.get(), -1});
  lifeline_ = std::move(pipe.write_end);
}

void Witness::dismiss() {
  if (!lifeline_) return;
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
  lifeline_.close();
}

}  // namespace preheat
