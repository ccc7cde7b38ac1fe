#pragma once

#include <sys/types.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "preheat/files/files.hpp"
#include "preheat/process/environment.hpp"

namespace preheat {

/// What a sandbox does with writes under one path. Where rules nest, the innermost holds; for one path, the last.
struct MountRule {
  enum class Writes {
    real,       ///< They go to `source`, or to the path itself if that is empty.
    discarded,  ///< They are seen inside the sandbox, and are gone with it.
  };

  fs::path path;
  Writes writes = Writes::real;
  fs::path source;
};

class SandboxUnavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A view of the file system, made by bubblewrap, in which every path is as it is outside, but read-only apart from
/// devices and the rules. Several children can share it. It guards against accidents, not against malice.
class Sandbox {
 public:
  /// Looks for bwrap on the site's PATH. It may make the folder `scratch`, which stays empty. Throws
  /// SandboxUnavailable, with bubblewrap's own reason.
  Sandbox(const std::vector<MountRule>& rules, const JobSite& site, const fs::path& scratch);
  Sandbox(const Sandbox&) = delete;
  Sandbox& operator=(const Sandbox&) = delete;
  ~Sandbox();

  /// The process to give as ChildSpec::sandbox.
  pid_t holder() const { return holder_; }

 private:
  /// Why there is no holder; empty if there is one.
  std::string start(const fs::path& program, const std::vector<std::string>& arguments);

  Descriptor lifeline_;
  pid_t bubblewrap_ = 0;
  pid_t holder_ = 0;
};

}  // namespace preheat
