#pragma once

#include <map>
#include <string>
#include <vector>

#include "preheat/process/environment.hpp"

namespace preheat {

/// What decides whether one node can use what another compiled. It holds no job id, host name or path. Every field
/// is always there, and reads "none" for a thing that the node lacks.
struct Fingerprint {
  /// By tag: python, torch, triton, compiler, cpu and gpu.
  std::map<std::string, std::string> fields;
  /// By tag: driver and nccl. Nodes should agree on these, but they do not divide caches.
  std::map<std::string, std::string> facts;

  /// The fields, as lines of "tag: value".
  std::string text() const;
  /// Sixteen hexadecimal digits, made from the fields alone.
  std::string id() const { return id_of(text()); }
  static std::string id_of(const std::string& text);
  /// The inverse of text().
  static Fingerprint parse(const std::string& text);
};

/// This node's fingerprint for a job, whose command may be empty. It starts no Python and makes no CUDA context, and
/// nothing that is missing or unreadable makes it throw.
Fingerprint take_fingerprint(const std::vector<std::string>& command, const JobSite& site);

}  // namespace preheat
