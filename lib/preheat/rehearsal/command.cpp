#include "preheat/rehearsal/command.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <span>

#include "preheat/config/error.hpp"
#include "preheat/files/files.hpp"

namespace preheat {
namespace {

using Words = std::span<const std::string>;

/// What torchrun would start on each rank, given the words that follow its name.
std::string worker_of_torchrun(Words words) {
  static const std::set<std::string> kSwitches = {"--standalone", "--module",   "-m",
                                                  "--no-python",  "--run-path", "--virtual-local-rank"};
  std::string worker = "python";
  while (!words.empty() && words.front().starts_with('-')) {
    std::string option = words.front();
    std::ranges::replace(option, '_', '-');
    if (option == "-m" || option == "--module") worker = "python -m";
    if (option == "--no-python") worker.clear();
    const bool alone = kSwitches.contains(option) || option.find('=') != std::string::npos;
    words = words.subspan(std::min<size_t>(alone ? 1 : 2, words.size()));
  }
  for (const std::string& word : words) worker += (worker.empty() ? "" : " ") + shell_quote(word);
  return words.empty() ? "python SCRIPT ARGUMENTS..." : worker;
}

}  // namespace

void refuse_launchers(const std::vector<std::string>& command) {
  if (command.empty()) return;
  const std::string program = fs::path(command.front()).filename();
  const bool by_module = command.size() > 2 && command[1] == "-m" &&
                         (command[2] == "torch.distributed.run" || command[2] == "torch.distributed.launch");
  if (program == "torchrun" || by_module) {
    throw UsageError("Preheat starts each rank itself, so the command must leave torchrun out; use: -- " +
                         worker_of_torchrun(Words(command).subspan(by_module ? 3 : 1)),
                     "job.command");
  }
  static const std::set<std::string> kLaunchers = {"accelerate", "deepspeed", "mpiexec", "mpirun", "srun"};
  if (kLaunchers.contains(program)) {
    throw UsageError(fmt::format("Preheat starts each rank itself, so the command must leave {} out; give what one "
                                 "rank runs, such as: -- python train.py",
                                 program),
                     "job.command");
  }
}

std::string obstacle_to(const std::vector<std::string>& command, const JobSite& site) {
  std::error_code error;
  if (!fs::is_directory(site.folder, error))
    return fmt::format("the job's folder {} does not exist", site.folder.string());
  const std::string& program = command.front();
  if (find_program(program, site)) return {};
  if (program.ends_with(".py")) return fmt::format("{0} is not a program; use: -- python {0}", shell_quote(program));
  return fmt::format("the job's program {} is not {}", shell_quote(program),
                     program.find('/') == std::string::npos ? "on the PATH" : "an executable file");
}

}  // namespace preheat
