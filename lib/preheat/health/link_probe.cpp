#include "preheat/health/link_probe.hpp"

#include <cmath>
#include <fstream>
#include <thread>

#include "preheat/health/pattern.hpp"

namespace preheat {
namespace {

constexpr int kPings = 5;
constexpr int kTrips = 4;
constexpr int kNoteTag = 1;
// After this long a pair starts no further round trip, so that a very slow link does not hold up the rest.
constexpr Seconds kEnoughTime{0.1};
// Spreads a suspect's chances over time, so that one burst of other traffic cannot spoil them all.
constexpr Seconds kPauseBeforeRetest{0.1};
constexpr double kNever = std::numeric_limits<double>::infinity();

/// For how long this thread has been ready to run without a core to run on. Zero if the kernel does not count that.
double seconds_starved() {
  double running = 0;
  double waiting = 0;
  std::ifstream("/proc/thread-self/schedstat") >> running >> waiting;
  return waiting / 1e9;
}

/// One end of a link. The rank that leads sends each message and times it, and the other sends it back.
class Probe {
 public:
  Probe(Device& device, const Communicator& hosts, Collectives& group, size_t count)
      : hosts_(hosts), group_(group), count_(count), out_(device, count), back_(device, count) {}

  void lead(LinkSample& sample) {
    peer_ = sample.second;
    sample.latency = sample.transfer = sample.unexcused = kNever;
    for (int ping = 0; ping < kPings; ++ping) sample.latency = std::min(sample.latency, time_trip(1));
    const Deadline enough = Deadline::after(kEnoughTime);
    for (int trip = 0; trip < kTrips && (trip == 0 || !enough.passed()); ++trip) {
      const auto pattern = [&](size_t position) { return Pattern::sent(group_.rank() + trip, position); };
      out_.fill(count_, pattern);
      back_.spoil(count_);
      tell(1);
      hear();
      const double starved_before = seconds_starved();
      const double seconds = time_trip(count_);
      const double starved_here = seconds_starved() - starved_before;
      const double starved = starved_here + hear();
      sample.transfer = std::min(sample.transfer, seconds);
      sample.unexcused = std::min(sample.unexcused, std::max(0.0, seconds - starved / 2));
      sample.wrong += back_.count_wrong(count_, pattern);
    }
    tell(0);
  }

  void follow(int leader) {
    peer_ = leader;
    for (int ping = 0; ping < kPings; ++ping) echo(1);
    while (hear() != 0) {
      const double starved_before = seconds_starved();
      tell(1);
      echo(count_);
      tell(static_cast<float>(seconds_starved() - starved_before));
    }
  }

 private:
  void send(DeviceSpan span) {
    group_.exchange(std::array{Transfer{span, peer_}}, {});
    group_.finish();
  }

  void receive(DeviceSpan span) {
    group_.exchange({}, std::array{Transfer{span, peer_}});
    group_.finish();
  }

  /// Half the time there and back.
  double time_trip(size_t count) {
    const auto start = Deadline::Clock::now();
    send(out_.span(count));
    receive(back_.span(count));
    return Seconds(Deadline::Clock::now() - start).count() / 2;
  }

  void echo(size_t count) {
    receive(back_.span(count));
    send(back_.span(count));
  }

  // The two ends keep in step over the host's network: the device's link may change what it carries.
  void tell(float value) {
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Isend(&value, 1, MPI_FLOAT, peer_, kNoteTag, hosts_.native(), &request), "MPI_Isend");
    hosts_.waits().wait(request, "a link test");
  }

  float hear() {
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Irecv(&heard_, 1, MPI_FLOAT, peer_, kNoteTag, hosts_.native(), &request), "MPI_Irecv");
    hosts_.waits().wait(request, "a link test");
    return heard_;
  }

  const Communicator& hosts_;
  Collectives& group_;
  size_t count_;
  TestBuffer out_;
  TestBuffer back_;
  int peer_ = 0;
  float heard_ = 0;
};

/// Gives every rank the results that each pair's leader holds.
void share(const Communicator& group, std::vector<LinkSample>& samples) {
  std::vector<int64_t> numbers;
  for (const LinkSample& sample : samples) {
    for (const double time : {sample.latency, sample.transfer, sample.unexcused}) {
      numbers.push_back(std::llround(time * 1e9));
    }
    numbers.push_back(sample.wrong);
  }
  group.all_reduce(numbers, Reduction::sum);
  auto number = numbers.begin();
  for (LinkSample& sample : samples) {
    for (double* time : {&sample.latency, &sample.transfer, &sample.unexcused}) {
      *time = static_cast<double>(*number++) / 1e9;
    }
    sample.wrong = *number++;
  }
}

}  // namespace

LinkSearch search_links(Device& device, const Communicator& group, size_t bytes, const LinkLimits& limits) {
  const std::unique_ptr<Collectives> collectives = device.connect(group);
  Probe probe(device, group, *collectives, bytes / sizeof(float));
  LinkSearch search(group.size(), limits);
  for (auto round = search.next_round(); !round.empty(); round = search.next_round()) {
    if (search.retesting()) std::this_thread::sleep_for(kPauseBeforeRetest);
    for (LinkSample& sample : round) {
      if (sample.first == group.rank()) probe.lead(sample);
      if (sample.second == group.rank()) probe.follow(sample.first);
    }
    share(group, round);
    search.record(round);
  }
  return search;
}

}  // namespace preheat
