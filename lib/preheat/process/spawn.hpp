#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "preheat/files/files.hpp"
#include "preheat/process/environment.hpp"

namespace preheat {

struct Pipe {
  Pipe();
  Descriptor read_end;
  Descriptor write_end;
};

/// Starts a program in a session of its own, out of reach of signals to this process's group, with default signal
/// handling. `descriptors[i]` becomes its descriptor i, where -1 means /dev/null; it inherits no others, so it
/// cannot keep MPI's sockets or the launcher's pipes open.
pid_t spawn(const fs::path& program, const std::vector<std::string>& arguments, const Environment& variables,
            const std::vector<int>& descriptors);

}  // namespace preheat
