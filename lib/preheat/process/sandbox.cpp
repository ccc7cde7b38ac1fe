#include "preheat/process/sandbox.hpp"

#include <fmt/format.h>
#include <mntent.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <map>

#include "preheat/files/installation.hpp"
#include "preheat/process/spawn.hpp"

namespace preheat {
namespace {

using Writes = MountRule::Writes;

constexpr std::string_view kReady = "holder ";

fs::path find_bubblewrap(const JobSite& site) {
  const JobSite own{"/", current_environment()};
  for (const auto& found :
       {find_program("bwrap", site), find_program("bwrap", own), find_program(PREHEAT_BWRAP, own)}) {
    if (found) return *found;
  }
  throw SandboxUnavailable("bwrap (bubblewrap) is not on the PATH");
}

std::vector<fs::path> mount_points() {
  std::vector<fs::path> points;
  FILE* table = ::setmntent("/proc/self/mounts", "re");
  if (table == nullptr) return points;
  while (const mntent* entry = ::getmntent(table)) points.emplace_back(entry->mnt_dir);
  ::endmntent(table);
  return points;
}

using Words = std::vector<std::string>;

/// `overlay` gives the arguments that discard the writes under a folder.
Words bubblewrap_arguments(const std::vector<MountRule>& rules, const std::function<Words(const fs::path&)>& overlay) {
  std::map<fs::path, MountRule> by_path;  // in which a folder comes before all that it holds
  for (const MountRule& rule : rules) by_path[fs::canonical(rule.path)] = rule;
  // An overlay shows one file system, so each that is mounted inside it needs its own.
  for (const fs::path& point : mount_points()) {
    fs::path above = point;
    while (!by_path.contains(above) && above.has_relative_path()) above = above.parent_path();
    if (by_path.contains(above) && by_path[above].writes == Writes::discarded)
      by_path[point].writes = Writes::discarded;
  }

  Words words = {"--ro-bind", "/", "/", "--dev-bind", "/dev", "/dev", "--bind", "/proc", "/proc"};
  for (const auto& [path, rule] : by_path) {
    std::error_code error;
    if (rule.writes == Writes::real) {
      words.insert(words.end(), {"--bind", rule.source.empty() ? path : rule.source, path});
    } else if (!path.has_relative_path()) {
      throw SandboxUnavailable("writes under / cannot be discarded, so the job must start in another folder");
    } else if (fs::is_directory(path, error)) {
      std::ranges::move(overlay(path), std::back_inserter(words));
    } else {
      words.insert(words.end(), {"--ro-bind-try", path, path});
    }
  }
  words.insert(words.end(), {"--chdir", "/", "--", "/bin/sh", "-c", fmt::format("echo {}$$; read -r _", kReady)});
  return words;
}

/// Reads until the holder has introduced itself, or bubblewrap has given up.
std::string read_greeting(const Descriptor& output) {
  std::string text;
  char letter = 0;
  while (!text.ends_with('\n') || text.find(kReady) == std::string::npos) {
    const ssize_t count = ::read(output.get(), &letter, 1);
    if (count > 0) text += letter;
    if (count == 0 || (count < 0 && errno != EINTR)) break;
  }
  return text;
}

}  // namespace

Sandbox::Sandbox(const std::vector<MountRule>& rules, const JobSite& site, const fs::path& scratch) {
  const fs::path bubblewrap = find_bubblewrap(site);
  std::string refusal = start(bubblewrap, bubblewrap_arguments(rules, [](const fs::path& folder) {
                                return Words{"--overlay-src", folder, "--tmp-overlay", folder};
                              }));
  if (refusal.ends_with("Unknown option --overlay-src")) {  // it is older than 0.11
    fs::create_directories(scratch);
    Words words = {scratch};
    const Words arguments = bubblewrap_arguments(rules, [&](const fs::path& folder) {
      const fs::path view = scratch / std::to_string(words.size() - 1);
      words.push_back(folder);
      return Words{"--bind", view, folder};
    });
    words.insert(words.end(), {"--", bubblewrap});
    words.insert(words.end(), arguments.begin(), arguments.end());
    refusal = start(installed_path("libexec/preheat/preheat-overlays"), words);
  }
  if (holder_ <= 0) throw SandboxUnavailable(refusal);
}

std::string Sandbox::start(const fs::path& program, const std::vector<std::string>& arguments) {
  Pipe input;
  Pipe output;
  bubblewrap_ = spawn(program, arguments, {}, {input.read_end.get(), output.write_end.get(), output.write_end.get()});
  lifeline_ = std::move(input.write_end);
  output.write_end.close();

  std::string greeting = read_greeting(output.read_end);
  if (const size_t start = greeting.rfind(kReady); start != std::string::npos) {
    std::from_chars(greeting.data() + start + kReady.size(), greeting.data() + greeting.size(), holder_);
  }
  if (holder_ > 0) return {};
  lifeline_.close();
  ::waitpid(bubblewrap_, nullptr, 0);
  std::ranges::replace(greeting, '\n', ' ');
  greeting.erase(greeting.find_last_not_of(". ") + 1);
  return greeting.empty() ? "bwrap failed without a reason" : greeting;
}

Sandbox::~Sandbox() {
  lifeline_.close();
  while (::waitpid(bubblewrap_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

}  // namespace preheat
