#include "preheat/gemm/watched_command.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "preheat/cluster/waits.hpp"
#include "preheat/process/spawn.hpp"
#include "preheat/report/echo.hpp"

namespace preheat {
namespace {

constexpr Seconds kGrace{10};
constexpr size_t kLongestLine = 1 << 16;

/// A command's output, on its way to the log and the user.
class Transcript {
 public:
  Transcript(const fs::path& log, std::string label, const std::vector<std::string>& markers)
      : path_(log), log_(open_file(log, O_WRONLY | O_CREAT | O_TRUNC)), label_(std::move(label)), markers_(markers) {}

  int input() const { return pipe_.write_end.get(); }
  /// The first crash marker that was seen; empty if none was.
  const std::string& crash() const { return crash_; }

  /// Takes what arrives within the time. Returns whether anything did.
  bool follow(int milliseconds) {
    pollfd source{pipe_.read_end.get(), POLLIN, 0};
    std::array<char, 1 << 16> buffer{};
    const ssize_t count = ::poll(&source, 1, milliseconds) > 0 ? ::read(source.fd, buffer.data(), buffer.size()) : 0;
    if (count <= 0) return false;
    const std::string_view bytes(buffer.data(), static_cast<size_t>(count));
    write_all(log_, bytes, path_);
    look_for_markers(bytes);
    for (const char letter : bytes) {
      const bool ends_line = letter == '\n' || letter == '\r';
      if (!ends_line) line_ += letter;
      if (ends_line || line_.size() >= kLongestLine) flush();
    }
    return true;
  }

  void flush() {
    if (!line_.empty()) echo_line(label_, std::exchange(line_, {}));
  }

 private:
  /// A marker counts even if it comes in two writes, or its line is never ended.
  void look_for_markers(std::string_view bytes) {
    recent_ += bytes;
    size_t longest = 0;
    for (const std::string& marker : markers_) {
      if (crash_.empty() && recent_.find(marker) != std::string::npos) crash_ = marker;
      longest = std::max(longest, marker.size());
    }
    recent_.erase(0, recent_.size() - std::min(recent_.size(), longest));
  }

  Pipe pipe_;
  fs::path path_;
  Descriptor log_;
  std::string label_;
  const std::vector<std::string>& markers_;
  std::string line_;
  std::string recent_;
  std::string crash_;
};

}  // namespace

CommandEnd run_watched(ChildSpec spec, const FallbackConfig& limits, const fs::path& log, const std::string& label) {
  constexpr int kTickMilliseconds = 50;
  Transcript transcript(log, label, limits.crash_markers);
  spec.output = transcript.input();
  Child child(spec);
  const Deadline limit = Deadline::after(limits.timeout);
  while (!child.status() && transcript.crash().empty() && !limit.passed()) transcript.follow(kTickMilliseconds);

  const bool timed_out = !child.status() && transcript.crash().empty();
  for (const pid_t process : child.processes()) child.signal(process, SIGTERM);
  for (const Deadline grace = Deadline::after(kGrace); !child.status() && !grace.passed();) {
    transcript.follow(kTickMilliseconds);
  }
  child.stop();
  while (transcript.follow(0)) {
  }
  transcript.flush();

  if (timed_out) return {fmt::format("was stopped after {:g} s (gemm.fallback.timeout)", limits.timeout.count()), true};
  if (!transcript.crash().empty()) return {fmt::format("crashed: it printed \"{}\"", transcript.crash())};
  return {child.status()->success() ? "" : child.status()->describe()};
}

}  // namespace preheat
