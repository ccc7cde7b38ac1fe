// Waits for the pipe on standard input to close, which means that its rank is gone, and says so on standard output,
// which is the rank's journal.
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <initializer_list>

int main() {
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGUSR1}) std::signal(signal, SIG_IGN);
  char byte = 0;
  while (::read(STDIN_FILENO, &byte, 1) < 0 && errno == EINTR) {
  }
  timespec now{};
  ::clock_gettime(CLOCK_REALTIME, &now);
  // A scheduler that kills a whole job kills this process too. The pause lets it, so that no rank seems to be first.
  constexpr useconds_t kPause = 30'000;
  ::usleep(kPause);
  // The line starts with a break, in case the rank died in the middle of one.
  std::printf("\n{\"event\":\"end\",\"ending\":\"died\",\"time\":%ld.%09ld}\n", now.tv_sec, now.tv_nsec);
}
