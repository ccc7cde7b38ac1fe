#include "preheat/process/spawn.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <unistd.h>

#include <array>
#include <csignal>

namespace preheat {
namespace {

std::vector<char*> pointers(std::vector<std::string>& words) {
  std::vector<char*> list;
  for (std::string& word : words) list.push_back(word.data());
  list.push_back(nullptr);
  return list;
}

}  // namespace

Pipe::Pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw_errno("create", "a pipe");
  read_end = Descriptor(ends[0]);
  write_end = Descriptor(ends[1]);
}

pid_t spawn(const fs::path& program, const std::vector<std::string>& arguments, const Environment& variables,
            const std::vector<int>& descriptors) {
  const int count = static_cast<int>(descriptors.size());
  const Descriptor null = open_file("/dev/null", O_RDWR);
  std::vector<Descriptor> sources;  // copies above the targets, so that placing one cannot overwrite the next
  for (const int fd : descriptors) sources.emplace_back(::fcntl(fd < 0 ? null.get() : fd, F_DUPFD_CLOEXEC, count));
  std::vector<int> inherited;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd")) {
    inherited.push_back(std::stoi(entry.path().filename()));
  }

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int target = 0; target < count; ++target)
    posix_spawn_file_actions_adddup2(&actions, sources[target].get(), target);
  for (const int fd : inherited) {
    if (fd >= count) posix_spawn_file_actions_addclose(&actions, fd);
  }

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  std::vector<std::string> words = {program.string()};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<std::string> assignments;
  for (const auto& [name, value] : variables) assignments.push_back(name + "=" + value);

  pid_t pid = 0;
  const int error =
      ::posix_spawn(&pid, program.c_str(), &actions, &attributes, pointers(words).data(), pointers(assignments).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  errno = error;
  if (error != 0) throw_errno("start", program);
  return pid;
}

}  // namespace preheat
