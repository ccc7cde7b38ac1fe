// Preloaded, it makes the main thread about twenty times slower while it computes, as a throttled core would be: a
// frequent interrupt keeps the thread busy for most of its time.
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <ctime>

namespace {

constexpr long kFreeNanoseconds = 50'000;
constexpr std::chrono::milliseconds kBusy(1);

timer_t timer;

void arm() {
  const itimerspec once{.it_value = {.tv_nsec = kFreeNanoseconds}};
  ::timer_settime(timer, 0, &once, nullptr);
}

void stall(int /*signal*/) {
  const auto end = std::chrono::steady_clock::now() + kBusy;
  while (std::chrono::steady_clock::now() < end) {
  }
  arm();
}

}  // namespace

// The interrupts run from one reading of the thread's own clock to the next, so that they do not disturb MPI.
extern "C" int clock_gettime(clockid_t clock, timespec* time) noexcept {
  static bool running = false;
  if (clock == CLOCK_THREAD_CPUTIME_ID) {
    running = !running;
    if (running) {
      std::signal(SIGRTMAX, stall);
      sigevent event{.sigev_signo = SIGRTMAX, .sigev_notify = SIGEV_THREAD_ID};
      event._sigev_un._tid = ::gettid();
      ::timer_create(CLOCK_MONOTONIC, &event, &timer);
      arm();
    } else {
      ::timer_delete(timer);
    }
  }
  return static_cast<int>(::syscall(SYS_clock_gettime, clock, time));
}
