#include <fmt/format.h>

#include "commands.hpp"
#include "preheat/report/judge.hpp"

namespace preheat {

void add_report_command(CLI::App& app, int& exit_code) {
  struct Options {
    std::string folder;
    bool json = false;
  };
  const auto options = std::make_shared<Options>();
  CLI::App* command = app.add_subcommand("report", "Print a run's verdict, and exit with its code");
  command->add_option("RUN", options->folder, "The run folder")->required();
  command->add_flag("--json", options->json, "Print it in the form of report.json");
  command->footer("Example:\n  preheat report run && source run/env.sh && torchrun ...");
  command->callback([options, &exit_code] {
    const Report report = read_verdict({options->folder});
    fmt::print("{}", options->json ? render_json(report) : render_text(report));
    exit_code = report.exit_code;
  });
}

}  // namespace preheat
