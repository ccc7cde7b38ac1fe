#pragma once

#include <CLI/CLI.hpp>

#include <map>

#include "gemm_command.hpp"
#include "preheat/run/request.hpp"

namespace preheat {

/// The subcommands that a launcher starts: run, verify, check and gemm.
class RunCommands {
 public:
  explicit RunCommands(CLI::App& app);

  /// Whether the command line, even a faulty one, named one of them.
  bool chosen() const;
  /// `command` is what followed "--". `mistake` is the parser's complaint, if it had one.
  int execute(std::vector<std::string> command, std::string mistake);

 private:
  CLI::App* add(CLI::App& app, RunRequest::Mode mode, const std::string& name, const std::string& description,
                const std::string& arguments);

  RunRequest request_;
  GemmOptions gemm_;
  std::map<RunRequest::Mode, CLI::App*> commands_;
};

}  // namespace preheat
