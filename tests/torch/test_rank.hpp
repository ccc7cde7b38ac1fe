#pragma once

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <functional>
#include <memory>
#include <set>
#include <string>

#include "preheat/capture/device_scope.hpp"
#include "preheat/stage/torch_phases.hpp"
#include "support/usage_error.hpp"

namespace preheat {

inline int world_size() { return Communicator::world().size(); }

/// Opens the back end that the suite runs against: the CPU, or the device that PREHEAT_TEST_DEVICE names. Nothing else
/// in this folder names one.
class TestBackend : public testing::Environment {
 public:
  void SetUp() override {
    const Config config = config_from("device: " + value_of(current_environment(), "PREHEAT_TEST_DEVICE", "cpu"));
    try {
      device = open_device(config.device, Cluster(Communicator::world(), RankGrid(config.parallel, world_size())));
    } catch (const UsageError& error) {
      GTEST_SKIP() << "this suite cannot run here: " << error.what();
    }
    scope_.emplace(at::Device(device->name()), device->stream());
  }

  void TearDown() override {
    scope_.reset();
    device.reset();
  }

  std::unique_ptr<Device> device;

 private:
  std::optional<DeviceScope> scope_;
};

inline auto* const test_backend = static_cast<TestBackend*>(testing::AddGlobalTestEnvironment(new TestBackend()));

inline at::Device test_device() { return {test_backend->device->name()}; }

/// Faults that a test puts between the model and the real collectives.
struct Tampering {
  /// Stands in for each all-reduce; `real` is the group's own.
  std::function<void(Collectives& real, DeviceSpan values, Reduction reduction)> all_reduce;
  /// Sees each buffer that a send or receive has filled.
  std::function<void(DeviceSpan received)> after_receive;
};

class TamperedCollectives : public Collectives {
 public:
  TamperedCollectives(std::unique_ptr<Collectives> real, const Tampering& tampering)
      : real_(std::move(real)), tampering_(tampering) {}

  int rank() const override { return real_->rank(); }
  int size() const override { return real_->size(); }
  void all_reduce(DeviceSpan values, Reduction reduction) override {
    if (tampering_.all_reduce) return tampering_.all_reduce(*real_, values, reduction);
    real_->all_reduce(values, reduction);
  }
  void broadcast(DeviceSpan values, int root) override { real_->broadcast(values, root); }
  void all_gather(DeviceSpan part, DeviceSpan whole) override { real_->all_gather(part, whole); }
  void reduce_scatter(DeviceSpan whole, DeviceSpan part) override { real_->reduce_scatter(whole, part); }
  void all_to_all(DeviceSpan sent, DeviceSpan received) override { real_->all_to_all(sent, received); }
  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    real_->exchange(sends, receives);
    if (!tampering_.after_receive) return;
    real_->finish();
    for (const Transfer& receive : receives) tampering_.after_receive(receive.span);
  }
  void finish() override { real_->finish(); }

 private:
  std::unique_ptr<Collectives> real_;
  const Tampering& tampering_;
};

class TamperedDevice : public Device {
 public:
  std::string name() const override { return real_->name(); }
  std::unique_ptr<Collectives> connect(const Communicator& group) override {
    return std::make_unique<TamperedCollectives>(real_->connect(group), tampering);
  }
  std::unique_ptr<Collectives> connect_all(const Communicator& group) override {
    return std::make_unique<TamperedCollectives>(real_->connect_all(group), tampering);
  }
  std::shared_ptr<std::byte[]> allocate(size_t bytes) override { return real_->allocate(bytes); }
  void copy(void* to, const void* from, size_t bytes) override { real_->copy(to, from, bytes); }
  void* stream() override { return real_->stream(); }
  size_t busy_side() const override { return real_->busy_side(); }
  double multiply(const float* left, const float* right, float* product) override {
    return real_->multiply(left, right, product);
  }

  Tampering tampering;

 private:
  Device* real_ = test_backend->device.get();
};

/// This process as one rank of a run with the given config.
struct TestRank {
  explicit TestRank(const std::string& yaml)
      : config(config_from(yaml)), cluster(Communicator::world(), RankGrid(config.parallel, world_size())) {
    cluster.world().waits().set_deadline(Deadline::after(Seconds(120)));
    at::set_num_threads(1);  // there may be more ranks than cores
  }

  PhaseContext context() { return {config, cluster, device, journal, site}; }
  void run_stage() { std::unique_ptr<TorchPhases>(preheat_new_torch_phases())->stage(context()); }
  void run_capture() { std::unique_ptr<TorchPhases>(preheat_new_torch_phases())->capture(context()); }
  bool is_last() const { return cluster.rank() + 1 == world_size(); }

  /// The name of each check that passed, and all that is known of any other.
  std::vector<std::string> outcomes() const {
    std::vector<std::string> list;
    for (const Check& check : journal.record().checks) {
      list.push_back(check.status == Status::pass ? check.name : check.name + " failed: " + check.detail);
    }
    return list;
  }

  /// The last check must have failed on all ranks: for `culprits` by their own fault, with `text` in the detail, and
  /// for the others as a consequence.
  void expect_failure(const std::string& name, const std::set<int>& culprits, const std::string& text) const {
    const std::vector<Check> checks = journal.record().checks;
    ASSERT_FALSE(checks.empty());
    const Check& check = checks.back();
    SCOPED_TRACE(fmt::format("rank {}: {}", cluster.rank(), check.detail));
    EXPECT_EQ(check.name, name);
    EXPECT_EQ(check.status, Status::fail);
    EXPECT_EQ(check.fault, culprits.contains(cluster.rank()) ? Fault::own : Fault::consequence);
    EXPECT_THAT(check.detail, testing::HasSubstr(text));
  }

  Config config;
  Cluster cluster;
  TamperedDevice device;
  Journal journal;
  JobSite site;
};

/// The `parallel` section that uses the most of tp 2, pp 2 and dp 2, in that order, that the world has room for.
inline std::string mixed_layout() {
  return fmt::format("parallel: {{tp: {}, pp: {}}}\n", world_size() >= 2 ? 2 : 1, world_size() >= 4 ? 2 : 1);
}

}  // namespace preheat
