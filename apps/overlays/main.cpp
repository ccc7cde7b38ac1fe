// usage: preheat-overlays PLACE FOLDER... -- PROGRAM ARGUMENT...
//
// Does what bubblewrap can only from 0.11 on. In a mount namespace of its own, it shows the Nth folder at PLACE/N, with
// writes going to memory, and then becomes the program.
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <string>

namespace {

void require(bool done, const std::string& action) {
  if (done) return;
  std::fprintf(stderr, "cannot %s: %s\n", action.c_str(), std::strerror(errno));
  ::_exit(1);
}

void write_to(const std::string& path, const std::string& text) {
  const int file = ::open(path.c_str(), O_WRONLY | O_CLOEXEC);
  require(file >= 0 && ::write(file, text.data(), text.size()) == std::ssize(text), "write " + path);
  ::close(file);
}

/// The user keeps their own ids, and loses the right to mount again when the program starts.
void leave_namespaces() {
  const std::string user = std::to_string(::geteuid());
  const std::string group = std::to_string(::getegid());
  if (::unshare(CLONE_NEWNS) != 0) {
    require(::unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0, "make a user namespace");
    write_to("/proc/self/setgroups", "deny");
    write_to("/proc/self/uid_map", user + " " + user + " 1");
    write_to("/proc/self/gid_map", group + " " + group + " 1");
  }
  require(::mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr) == 0, "keep mounts to this namespace");
}

/// No path goes into the options, where a comma or a colon in it would be syntax.
void mount_overlay(const std::string& folder, const std::string& name) {
  const int lower = ::open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC);
  require(lower >= 0, "open " + folder);
  for (const char* ending : {"", ".upper", ".work"}) {
    require(::mkdir((name + ending).c_str(), 0755) == 0, "make a folder in memory");
  }
  const std::string options = "lowerdir=/proc/self/fd/" + std::to_string(lower) + ",upperdir=" + name +
                              ".upper,workdir=" + name + ".work,userxattr";
  require(::mount("overlay", name.c_str(), "overlay", 0, options.c_str()) == 0, "mount an overlay on " + folder);
}

}  // namespace

int main(int argc, char** argv) {
  int divider = 2;
  while (divider < argc && std::strcmp(argv[divider], "--") != 0) ++divider;
  errno = EINVAL;
  require(divider + 1 < argc, "find the program to run");

  leave_namespaces();
  require(::mount("tmpfs", argv[1], "tmpfs", 0, "mode=0700") == 0 && ::chdir(argv[1]) == 0,
          std::string("mount a tmpfs on ") + argv[1]);
  for (int i = 2; i < divider; ++i) mount_overlay(argv[i], std::to_string(i - 2));
  ::execv(argv[divider + 1], argv + divider + 1);
  require(false, std::string("run ") + argv[divider + 1]);
}
