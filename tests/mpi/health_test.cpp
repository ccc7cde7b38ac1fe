#include "preheat/health/health.hpp"

#include <gmock/gmock.h>

#include <cfenv>
#include <cstring>
#include <functional>
#include <thread>

#include "preheat/device/mpi/cpu_device.hpp"
#include "support/scratch_folder.hpp"
#include "support/usage_error.hpp"

namespace preheat {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

/// Called with the operation's name and its output, once it is complete.
using Damage = std::function<void(std::string_view, DeviceSpan)>;

void flip_last_value(DeviceSpan span) { static_cast<std::byte*>(span.data)[span.bytes() - 2] ^= std::byte{0x40}; }

/// Real collectives, with a defect on the way in.
class DamagedCollectives : public Collectives {
 public:
  DamagedCollectives(std::unique_ptr<Collectives> real, Damage damage)
      : real_(std::move(real)), damage_(std::move(damage)) {}

  int rank() const override { return real_->rank(); }
  int size() const override { return real_->size(); }
  void all_reduce(DeviceSpan values, Reduction reduction) override {
    real_->all_reduce(values, reduction);
    damage_("all-reduce", values);
  }
  void broadcast(DeviceSpan values, int root) override { real_->broadcast(values, root); }
  void all_gather(DeviceSpan part, DeviceSpan whole) override {
    real_->all_gather(part, whole);
    damage_("all-gather", whole);
  }
  void reduce_scatter(DeviceSpan whole, DeviceSpan part) override {
    real_->reduce_scatter(whole, part);
    damage_("reduce-scatter", part);
  }
  void all_to_all(DeviceSpan sent, DeviceSpan received) override {
    real_->all_to_all(sent, received);
    damage_("all-to-all", received);
  }
  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    real_->exchange(sends, receives);
    for (const Transfer& receive : receives) damage_("sends", receive.span);
  }
  void finish() override { real_->finish(); }

 private:
  std::unique_ptr<Collectives> real_;
  Damage damage_;
};

struct TestDevice : Device {
  std::string name() const override { return label; }
  std::unique_ptr<Collectives> connect(const Communicator& group) override {
    return std::make_unique<DamagedCollectives>(real->connect(group), damage);
  }
  std::shared_ptr<std::byte[]> allocate(size_t bytes) override { return real->allocate(bytes); }
  void copy(void* to, const void* from, size_t bytes) override {
    real->copy(to, from, bytes);
    damage("copy", {to, bytes, Element::byte});
  }
  size_t busy_side() const override { return real->busy_side(); }
  double multiply(const float* left, const float* right, float* product) override {
    return real->multiply(left, right, product);
  }

  std::unique_ptr<Device> real = open_cpu_device();
  std::string label = "cpu";
  Damage damage = [](std::string_view, DeviceSpan) {};
};

class Health : public testing::Test {
 protected:
  /// Runs the phase as if rank R were on the host with the letter `hosts[R]`.
  void run(std::string_view hosts, const std::string& yaml = "") {
    Config config = config_from(yaml);
    config.cache.local = scratch_.path() / "cache";
    const Cluster cluster(world_, RankGrid(config.parallel, world_.size()), std::string(1, hosts.at(world_.rank())));
    check_health({config, cluster, device_, journal_, JobSite{}});
  }

  void damage_on(int rank, const std::string& operation, const std::function<void(DeviceSpan)>& damage) {
    if (world_.rank() != rank) return;
    device_.damage = [=](std::string_view done, DeviceSpan span) {
      if (done == operation) damage(span);
    };
  }

  /// "RANK CHECK" for each failure of this kind, on any rank.
  std::vector<std::string> failures(Fault fault = Fault::own) const {
    std::string own;
    for (const Check& check : journal_.record().checks) {
      if (check.status == Status::fail && check.fault == fault) own += std::to_string(world_.rank()) + " " + check.name;
    }
    std::vector<std::string> all = world_.all_gather(own);
    std::erase(all, "");
    return all;
  }

  std::string detail(int rank, const std::string& name) const {
    std::string own = "(no such check)";
    for (const Check& check : journal_.record().checks) {
      if (check.name == name) own = check.detail;
    }
    return world_.broadcast(own, rank);
  }

  Communicator world_ = Communicator::world();
  ScratchFolder scratch_;
  TestDevice device_;
  Journal journal_;
};

class HealthWithMajority : public Health {
  void SetUp() override {
    if (world_.size() < 3) GTEST_SKIP() << "needs 3 ranks";
  }
};

class HealthOfFour : public Health {
  void SetUp() override {
    if (world_.size() != 4) GTEST_SKIP() << "needs 4 ranks";
  }
};

void dawdle(DeviceSpan span) {
  if (span.count > 1) std::this_thread::sleep_for(std::chrono::milliseconds(150));
}

TEST_F(Health, SoundNodesPass) {
  run("abcd");
  EXPECT_FALSE(world_.any(journal_.failed()));
  EXPECT_THAT(detail(0, "cache folder"), HasSubstr("free"));
  EXPECT_THAT(detail(0, "dp collectives"), HasSubstr(world_.size() > 1 ? "all values right" : "no such check"));
  EXPECT_TRUE(fs::exists(scratch_.path() / "cache"));
}

TEST_F(HealthWithMajority, NamesTheNodeThatChangesDataAndNotItsPartners) {
  damage_on(1, "sends", flip_last_value);
  run("abcd");
  EXPECT_THAT(failures(), ElementsAre("1 link"));
  EXPECT_THAT(failures(Fault::consequence), IsEmpty());
  EXPECT_THAT(detail(1, "link"), HasSubstr("values changed"));
}

TEST_F(HealthWithMajority, NamesTheSlowNodeAndNotItsPartners) {
  damage_on(0, "sends", dawdle);
  run("abcd");
  EXPECT_THAT(failures(), ElementsAre("0 link"));
}

TEST_F(HealthWithMajority, TracesWrongCollectivesToOneRankOfANode) {
  damage_on(2, "sends", flip_last_value);
  run("aaaa");
  EXPECT_THAT(failures(), ElementsAre("2 dp collectives"));
  EXPECT_THAT(detail(2, "dp collectives"), HasSubstr("in pairs"));
}

TEST_F(HealthWithMajority, TracesLowBandwidthToOneRankOfANode) {
  damage_on(1, "sends", dawdle);
  run("aaaa", "health: {min_bandwidth: {dp: 200kB/s}, message_size: 8KiB, iterations: 1}");
  EXPECT_THAT(failures(), ElementsAre("1 dp collectives"));
}

TEST_F(HealthWithMajority, LimitsThatNoOneMeetsFailWithoutACulprit) {
  run("aaaa", "health: {min_bandwidth: 100TB/s, message_size: 8KiB}");
  EXPECT_THAT(failures(), IsEmpty());
  EXPECT_EQ(failures(Fault::consequence).size(), world_.size());
  EXPECT_THAT(detail(0, "dp collectives"), HasSubstr("health.min_bandwidth asks for 100 TB/s"));
}

TEST_F(HealthWithMajority, NamesTheRankWhoseArithmeticDiffers) {
  if (world_.rank() == 0) std::fesetround(FE_UPWARD);
  run("aaaa");
  std::fesetround(FE_TONEAREST);
  EXPECT_THAT(failures(), ElementsAre("0 compute"));
}

TEST_F(HealthWithMajority, NamesTheRankWhoseDeviceMemoryFailsOnce) {
  int copies = 0;
  damage_on(1, "copy", [&](DeviceSpan span) {
    if (++copies == 6) flip_last_value(span);
  });
  run("aaaa");
  EXPECT_THAT(failures(), ElementsAre("1 compute"));
  EXPECT_THAT(detail(1, "compute"), HasSubstr("when repeated"));
}

class HealthOfOperation : public HealthWithMajority, public testing::WithParamInterface<const char*> {};

TEST_P(HealthOfOperation, OneWrongValueIsFound) {
  damage_on(1, GetParam(), flip_last_value);
  run("aaaa", "health: {message_size: 300KiB}");
  EXPECT_THAT(failures(), ElementsAre("1 dp collectives"));
  EXPECT_THAT(detail(1, "dp collectives"), HasSubstr(std::string(GetParam()) + " gave wrong values on 1 of"));
}

INSTANTIATE_TEST_SUITE_P(Each, HealthOfOperation,
                         testing::Values("all-reduce", "all-gather", "reduce-scatter", "all-to-all"));

TEST_F(HealthOfFour, WarnsOfATpGroupAcrossNodesAndTestsEachAxis) {
  run("abab", "parallel: {tp: 2, pp: 2}");
  EXPECT_FALSE(world_.any(journal_.failed()));
  EXPECT_THAT(detail(3, "tp placement"), HasSubstr("spans 2 nodes"));
  EXPECT_THAT(detail(3, "tp collectives"), HasSubstr("all values right"));
  EXPECT_THAT(detail(3, "pp collectives"), HasSubstr("all values right"));
}

TEST_F(HealthOfFour, TestsTheLinkOfEachGpuAndBlamesNeitherOfTwoNodes) {
  device_.label = "cuda:0";
  damage_on(3, "sends", flip_last_value);
  run("aabb");
  EXPECT_THAT(failures(), IsEmpty());
  EXPECT_THAT(failures(Fault::consequence), ElementsAre("1 link", "3 link"));
}

}  // namespace
}  // namespace preheat
