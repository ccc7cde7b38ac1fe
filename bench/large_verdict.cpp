// Does rank 0's work for a world too large to launch here, in which every rank has the journal of one real rank, and
// prints the seconds spent on hearing the ranks and on the verdict.
//
//     large_verdict JOURNAL WORLD
#include <fmt/format.h>

#include "preheat/cluster/waits.hpp"
#include "preheat/files/files.hpp"
#include "preheat/report/judge.hpp"

int main(int argc, char** argv) {
  using namespace preheat;
  if (argc != 3) return kExitUsage;
  const std::string events = read_file(argv[1]);
  std::vector<RankRecord> records(std::stoul(argv[2]));

  const auto start = Deadline::Clock::now();
  for (int rank = 0; rank < std::ssize(records); ++rank) {
    records[rank].apply_lines(events);
    records[rank].rank = rank;
    records[rank].host = fmt::format("node{:04}", rank / 8);
  }
  const auto heard = Deadline::Clock::now();
  const Report report = judge(records);
  const size_t bytes = render_json(report).size() + render_text(report).size();
  fmt::print("{} {} {}\n", Seconds(heard - start).count(), Seconds(Deadline::Clock::now() - heard).count(), bytes);
  return report.exit_code;
}
