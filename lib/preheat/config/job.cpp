#include "preheat/config/job.hpp"

#include "preheat/config/encoding.hpp"

namespace preheat {
namespace {

std::vector<std::filesystem::path> read_paths(const Setting* list) {
  std::vector<std::filesystem::path> paths;
  if (list == nullptr) return paths;
  for (const Setting& item : list->items()) paths.push_back(item.file_path());
  return paths;
}

}  // namespace

JobConfig read_job(const Setting& section) {
  section.allow_keys({"command", "steps", "calls", "writable", "overlay", "sandbox", "launcher", "trackers",
                      "tape_budget", "compile_memory", "gradient_tolerance"});
  JobConfig config;
  if (const Setting* command = section.find("command")) {
    if (command->kind == Setting::Kind::scalar && command->text().find(' ') != std::string::npos) {
      command->fail("must be a list with one item for each argument, such as [python, train.py]");
    }
    for (const Setting& word : command->items()) config.command.push_back(word.text());
  }
  if (const Setting* steps = section.find("steps")) config.steps = steps->integer(0);
  if (const Setting* sandbox = section.find("sandbox")) config.sandbox = sandbox->boolean();
  if (const Setting* calls = section.find("calls")) config.calls = calls->integer(0);
  if (const Setting* launcher = section.find("launcher")) {
    config.launcher = static_cast<Launcher>(launcher->choice(kLauncherNames));
  }
  if (const Setting* trackers = section.find("trackers")) config.trackers = trackers->boolean();
  if (const Setting* budget = section.find("tape_budget")) config.tape_budget = budget->bytes();
  if (const Setting* memory = section.find("compile_memory")) {
    config.compile_memory = memory->bytes();
    if (config.compile_memory == 0) memory->fail("must be above zero, such as 1GiB");
  }
  if (const Setting* tolerance = section.find("gradient_tolerance")) config.gradient_tolerance = tolerance->number(0);
  config.writable = read_paths(section.find("writable"));
  config.overlay = read_paths(section.find("overlay"));
  return config;
}

PREHEAT_ENCODE(JobConfig, command, steps, calls, writable, overlay, sandbox, launcher, trackers, tape_budget,
               compile_memory, gradient_tolerance)

}  // namespace preheat
