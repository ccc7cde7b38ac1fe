#include <fcntl.h>
#include <fmt/format.h>

#include <limits>

#include "commands.hpp"
#include "preheat/files/files.hpp"
#include "preheat/report/folding.hpp"
#include "preheat/report/html.hpp"
#include "preheat/report/judge.hpp"
#include "preheat/report/junit.hpp"
#include "preheat/report/watched_job.hpp"

namespace preheat {
namespace {

struct ReportOptions {
  std::string folder;
  std::string page;
  bool json = false;
  bool junit = false;
  bool bad_hosts = false;
  bool wait = false;
  bool allow_cold = false;
};

std::string render(const Report& report, const ReportOptions& options) {
  if (options.json) return render_json(report);
  if (options.junit) return render_junit(report);
  if (!options.bad_hosts) return render_text(report);
  const std::vector<std::string> hosts = bad_hosts(report);
  return hosts.empty() ? "" : fold_hosts(hosts, std::numeric_limits<size_t>::max()) + '\n';
}

}  // namespace

void add_report_command(CLI::App& app, int& exit_code) {
  const auto options = std::make_shared<ReportOptions>();
  CLI::App* command = app.add_subcommand("report", "Print a run's verdict, and exit with its code");
  command->add_option("RUN", options->folder, "The run folder")->required();
  CLI::Option* json = command->add_flag("--json", options->json, "Print it in the form of report.json");
  CLI::Option* junit = command->add_flag("--junit", options->junit, "Print it as JUnit XML")->excludes(json);
  CLI::Option* bad_hosts =
      command
          ->add_flag("--bad-hosts", options->bad_hosts, "Print only the hosts to avoid, as sbatch --exclude takes them")
          ->excludes(json, junit);
  CLI::Option* html = command->add_option("--html", options->page, "Print it as one web page, or write that to FILE")
                          ->type_name("[FILE]")
                          ->expected(0, 1)
                          ->excludes(json, junit, bad_hosts);
  command->add_flag("--wait", options->wait, "First wait until the run has a verdict, or can no longer give one");
  command->add_flag("--allow-cold", options->allow_cold, "Exit 0 if the cluster is healthy, though the warmup failed");
  command->footer("Example:\n  preheat report run && source run/env.sh && torchrun ...");
  command->callback([options, html, &exit_code] {
    const RunFolder folder{options->folder};
    if (options->wait) await_verdict(folder);
    Report report = read_verdict(folder);
    add_watched_job(folder, report);
    const std::string text =
        html->count() > 0 ? render_html(report, read_stage_timelines(folder, report)) : render(report, *options);
    if (options->page.empty()) {
      fmt::print("{}", text);
    } else {  // not by rename, which would replace a link, a pipe or a device
      write_all(open_file(options->page, O_WRONLY | O_CREAT | O_TRUNC), text, options->page);
    }
    exit_code = options->allow_cold && cluster_is_healthy(report) ? kExitPassed : report.exit_code;
  });
}

}  // namespace preheat
