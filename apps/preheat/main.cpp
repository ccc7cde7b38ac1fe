#include <fmt/format.h>

#include "cache_command.hpp"
#include "commands.hpp"
#include "preheat/cache/library_versions.hpp"
#include "preheat/cluster/cluster.hpp"
#include "preheat/files/installation.hpp"
#include "preheat/report/markup.hpp"
#include "preheat/report/report.hpp"
#include "run_command.hpp"

int main(int argc, char** argv) {
  using namespace preheat;
  // What follows "--" is the user's command, which the parser must not touch.
  char** const end = argv + argc;
  char** const divider = std::find(argv + 1, end, std::string_view("--"));
  const std::vector<std::string> command(divider == end ? end : divider + 1, end);

  CLI::App app("Checks a cluster and compiles a PyTorch job's graphs, all stages at once, before the job starts.",
               "preheat");
  app.set_version_flag("--version", [] {
    return fmt::format("preheat {}\n{}\n{}" PREHEAT_BUILT_WITH, version(), mpi_version(), store_library_versions());
  });
  app.footer(
      "Examples:\n  mpirun -n 4 preheat run --out run -- python train.py\n  preheat report run && source run/env.sh && "
      "torchrun --nproc-per-node 4 train.py\n  srun --mpi=pmix preheat check");
  app.require_subcommand(1);
  int exit_code = kExitPassed;
  RunCommands runs(app);
  add_plan_command(app, command, exit_code);
  add_report_command(app, exit_code);
  add_explain_command(app, exit_code);
  add_cache_command(app, exit_code);

  try {
    std::string mistake;
    try {
      app.parse(static_cast<int>(divider - argv), argv);
      if (divider != end && command.empty()) mistake = "no command follows --";
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app.exit(error);
      mistake = fmt::format("{}; see preheat --help", error.what());
      if (!runs.chosen()) throw UsageError(mistake);
    }
    return runs.chosen() ? runs.execute(command, mistake) : exit_code;
  } catch (const std::exception& error) {
    fmt::print(stderr, "preheat: error: {}\n", printable(error.what(), "\t\n"));
    return dynamic_cast<const UsageError*>(&error) != nullptr ? kExitUsage : kExitFailed;
  }
}
