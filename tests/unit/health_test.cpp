#include <gmock/gmock.h>

#include "preheat/health/collective_trial.hpp"
#include "preheat/health/majority.hpp"
#include "preheat/health/resources.hpp"
#include "support/scratch_folder.hpp"
#include "support/usage_error.hpp"

namespace preheat {
namespace {

using testing::DoubleEq;
using testing::ElementsAre;
using testing::Pair;

TEST(HealthConfig, LimitsAreForAllGroupsOrByGroupAndReachEveryRank) {
  const Config written = config_from("health: {min_bandwidth: {tp: 200GB/s, link: 10GB}, max_latency: 50us}");
  const HealthConfig config = decode_config(encode_config(written)).health;
  EXPECT_THAT(config.min_bandwidth, ElementsAre(Pair("link", 10e9), Pair("tp", 200e9)));
  EXPECT_EQ(config.max_latency.size(), 5);
  EXPECT_THAT(config.max_latency.at("pp"), DoubleEq(50e-6));
}

TEST(HealthConfig, RefusesNonsense) {
  EXPECT_THAT([] { config_from("health: {min_bandwidth: {ep: 1GB}}"); }, Refuses("ep"));
  EXPECT_THAT([] { config_from("health: {min_bandwidth: fast}"); }, Refuses("job.yaml:1: health.min_bandwidth"));
  EXPECT_THAT([] { config_from("health: {message_size: 4}"); }, Refuses("from 1KiB to 1GiB"));
  EXPECT_THAT([] { config_from("health: {slow_factor: 1}"); }, Refuses("health.slow_factor"));
}

TEST(BusBandwidth, UsesTheFactorsOfNcclTests) {
  EXPECT_DOUBLE_EQ(bus_bandwidth(Operation::all_reduce, 8, 800, 2), 700);
  EXPECT_DOUBLE_EQ(bus_bandwidth(Operation::all_gather, 8, 800, 2), 350);
  EXPECT_DOUBLE_EQ(bus_bandwidth(Operation::reduce_scatter, 8, 800, 2), 350);
  EXPECT_DOUBLE_EQ(bus_bandwidth(Operation::all_to_all, 8, 800, 2), 350);
  EXPECT_DOUBLE_EQ(bus_bandwidth(Operation::sends, 8, 800, 2), 400);
}

TEST(Majority, TheFirstValueWinsATie) {
  const Majority clear = find_majority<int>({1, 2, 2});
  EXPECT_EQ(clear.value, 2);
  EXPECT_FALSE(clear.tied);
  const Majority tie = find_majority<int>({3, 5, 4, 4, 5});
  EXPECT_EQ(tie.value, 5);
  EXPECT_TRUE(tie.tied);
}

TEST(AvailableMemory, IsTheLeastOfTheKernelsFigureAndTheControlGroupsLimits) {
  const ScratchFolder root;
  root.write("proc/meminfo", "MemTotal: 9000 kB\nMemFree: 10 kB\nMemAvailable: 8000 kB\n");
  EXPECT_EQ(available_memory(root.path()), 8000 * 1024);

  root.write("proc/self/cgroup", "4:memory:/slurm/job\n0::/job/step\n");
  root.write("sys/fs/cgroup/job/step/memory.max", "max\n");
  root.write("sys/fs/cgroup/job/memory.max", "500000\n");
  EXPECT_EQ(available_memory(root.path()), 500000);

  root.write("sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes", "40000\n");
  EXPECT_EQ(available_memory(root.path()), 40000);
}

}  // namespace
}  // namespace preheat
