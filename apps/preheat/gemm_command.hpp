#pragma once

#include <CLI/CLI.hpp>

#include <string>
#include <vector>

namespace preheat {

/// The arguments of `preheat gemm`, each of which stands for a key of the `gemm` section.
class GemmOptions {
 public:
  void add_to(CLI::App& command);
  /// What was given, as "key.path=value".
  std::vector<std::string> overrides() const;

 private:
  std::vector<std::string> models_;
  std::string target_;
  std::string cache_dir_;
  std::string shapes_;
  std::string fallback_;
  std::string jobs_;
  bool fast_ = false;
  bool trust_remote_code_ = false;
};

}  // namespace preheat
