#include "preheat/config/hub_download.hpp"

#include <fmt/format.h>
#include <spawn.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <sstream>
#include <vector>

#include "preheat/files/files.hpp"

namespace preheat {
namespace {

std::string name_of(const Descriptor& file) { return fmt::format("/proc/self/fd/{}", file.get()); }

/// The status is that of the last response, and the commit that of the first which names one.
void read_headers(const std::string& text, HubReply& reply) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::string first;
    words >> first;
    if (first.starts_with("HTTP/")) words >> reply.status;
    if (::strcasecmp(first.c_str(), "x-repo-commit:") == 0 && reply.commit.empty()) words >> reply.commit;
  }
}

}  // namespace

HubReply download_from_hub(const std::string& url, const std::string& token, size_t max_bytes) {
  // curl's standard input, output and error, then the response's headers.
  std::array<Descriptor, 4> files;
  for (Descriptor& file : files) {
    file = Descriptor(::memfd_create("download", MFD_CLOEXEC));
    if (!file) throw_errno("create", "a file for the download");
  }
  if (!token.empty()) write_all(files[0], fmt::format("Authorization: Bearer {}\n", token), "the hub's token");
  ::lseek(files[0].get(), 0, SEEK_SET);

  // clang-format off
  std::vector<std::string> words = {
      "curl", "--disable", "--silent", "--show-error", "--location", "--globoff", "--proto", "=http,https",
      "--connect-timeout", "15", "--max-time", "60", "--max-filesize", std::to_string(max_bytes),
      "--header", "@-", "--dump-header", "/dev/fd/3", "--url", url};
  // clang-format on
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  for (int i = 0; i < std::ssize(files); ++i) ::posix_spawn_file_actions_adddup2(&actions, files.at(i).get(), i);
  pid_t curl = 0;
  const int refusal = ::posix_spawnp(&curl, "curl", &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (refusal != 0) return {.error = fmt::format("cannot run curl: {}", std::strerror(refusal))};

  int status = 0;
  while (::waitpid(curl, &status, 0) < 0 && errno == EINTR) {
  }
  if (status != 0) {
    const std::string complaint = read_file(name_of(files[2]), 300);
    return {.error = complaint.empty() ? "curl was killed" : complaint.substr(0, complaint.find('\n'))};
  }
  HubReply reply{.body = read_file(name_of(files[1]), max_bytes + 1)};
  read_headers(read_file(name_of(files[3]), 1 << 20), reply);
  return reply;
}

}  // namespace preheat
