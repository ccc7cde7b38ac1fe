#include "run_command.hpp"

#include "preheat/run/run.hpp"

namespace preheat {
namespace {

/// Help with a usage line of our own. App::usage() is newer than Debian 12's CLI11.
class UsageLine : public CLI::Formatter {
 public:
  explicit UsageLine(std::string line) : line_(std::move(line)) {}
  std::string make_usage(const CLI::App* /*app*/, std::string /*name*/) const override {
    return "Usage: " + line_ + "\n";
  }

 private:
  std::string line_;
};

}  // namespace

using Mode = RunRequest::Mode;

RunCommands::RunCommands(CLI::App& app) {
  add(app, Mode::run, "run", "Check the cluster, and compile all that the job will compile",
      "[CONFIG] [OPTIONS] [-- COMMAND...]")
      ->footer("Example:\n  mpirun -n 8 preheat run job.yaml --out run -- python train.py --pp 4 --tp 2");
  commands_[Mode::run]->add_flag("--force", request_.force, "Rehearse even if nothing has changed");
  add(app, Mode::verify, "verify", "Fail if the job would compile anything; keep nothing",
      "[CONFIG] [OPTIONS] -- COMMAND...")
      ->footer("Example:\n  mpirun -n 8 preheat verify job.yaml -- python train.py --pp 4 --tp 2");
  add(app, Mode::check, "check", "Smoke-test the cluster, on a built-in model by default", "[CONFIG] [OPTIONS]")
      ->footer("Example:\n  srun --mpi=pmix preheat check --set parallel.tp=8");
  gemm_.add_to(*add(app, Mode::gemm, "gemm", "Fill DeepGEMM's cache for some models, with or without a GPU",
                    "MODEL:TP... [OPTIONS]"));
}

CLI::App* RunCommands::add(CLI::App& app, Mode mode, const std::string& name, const std::string& description,
                           const std::string& arguments) {
  CLI::App* command = commands_[mode] = app.add_subcommand(name, description);
  command->formatter(std::make_shared<UsageLine>("mpirun -n N preheat " + name + " " + arguments));
  command->add_option(mode == Mode::gemm ? "--config" : "CONFIG", request_.config_file, "A YAML or JSON config");
  // Taken as soon as it is seen, so that a later mistake still outdates the verdict in that folder.
  command->add_option("--out", request_.out, "The run folder, which may be used again")
      ->type_name("DIR")
      ->capture_default_str()
      ->trigger_on_parse();
  command->add_option("--set", request_.overrides, "Override the config")
      ->type_name("KEY.PATH=VALUE")
      ->allow_extra_args(false);
  command->add_option("--phases", request_.phases, "Run only these phases, and setup")
      ->type_name("A,B")
      ->delimiter(',')
      ->allow_extra_args(false);
  return command;
}

bool RunCommands::chosen() const {
  return std::ranges::any_of(commands_, [](const auto& entry) { return entry.second->count() > 0; });
}

int RunCommands::execute(std::vector<std::string> command, std::string mistake) {
  for (const auto& [mode, subcommand] : commands_) {
    if (subcommand->count() > 0) request_.mode = mode;
  }
  request_.command = std::move(command);
  request_.mistake = std::move(mistake);
  if ((request_.mode == Mode::check || request_.mode == Mode::gemm) && !request_.command.empty()) {
    request_.mistake = commands_[request_.mode]->get_name() + " takes no command; to rehearse one, use preheat run";
  }
  const std::vector<std::string> gemm = gemm_.overrides();
  request_.overrides.insert(request_.overrides.begin(), gemm.begin(), gemm.end());
  return run(request_);
}

}  // namespace preheat
