#include "preheat/gemm/gemm_phase.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <set>

#include "preheat/cache/digest.hpp"
#include "preheat/cache/node_traits.hpp"
#include "preheat/gemm/failure.hpp"
#include "preheat/gemm/fallback.hpp"
#include "preheat/gemm/farm.hpp"
#include "preheat/gemm/proof.hpp"
#include "preheat/gemm/worker.hpp"
#include "preheat/process/cpus.hpp"
#include "preheat/report/echo.hpp"
#include "preheat/report/folding.hpp"

namespace preheat {
namespace {

/// Collective over the node. A scheduler may give each rank CPUs of its own.
std::vector<int> cpus_of_node(const Communicator& node) {
  std::set<int> cpus;
  for (const std::string& list : node.all_gather(nlohmann::json(unbound_cpus()).dump())) {
    cpus.merge(nlohmann::json::parse(list).get<std::set<int>>());
  }
  return {cpus.begin(), cpus.end()};
}

/// Takes the plan's shapes to proven kernels. Every method is collective over the nodes' first ranks.
class DerivedKernels {
 public:
  DerivedKernels(const GemmNode& node, const GemmPlan& plan)
      : node_(node), plan_(plan), leaders_(node.context.cluster.leaders()) {}

  void warm() {
    if (!everywhere([&] { require_plain_nvcc(node_); }) || !choose_target() || !record()) return;
    // Nodes with another GPU, nvcc or DeepGEMM want other kernels, and so build their own.
    Hasher names;
    for (const Kernel& kernel : recording_.kernels) names.add(kernel.cubin.string());
    const Communicator group = leaders_.split(names.take().hex());
    if (leaders_.rank() != 0 && group.rank() == 0) {
      node_.journal.warn("kernels", "DeepGEMM wants other kernels here than on rank 0's node, so they are built apart");
    }
    gather_cubins(group);
    if (!leaders_.all(!node_.journal.failed())) return;

    node_.journal.progress("prove");
    node_.attempt([&] {
      publish_and_prove(node_, target_, recording_.kernels, *stock_, plan_.m_values.back());
      stock_->clear_waiting_places();
      launch();
    });
    if (group.all(!node_.journal.failed()) && group.rank() == 0) node_.attempt([&] { save(); });
  }

 private:
  bool everywhere(const std::function<void()>& work) const { return leaders_.all(node_.attempt(work)); }

  /// A node with no GPU of its own builds for that of the first node that has one.
  bool choose_target() {
    const bool worth_asking = !node_.config.target || gpu_traits().architectures != GpuTraits().architectures;
    if (!everywhere([&] { gpu_ = worth_asking ? find_present_gpu(node_) : std::nullopt; })) return false;
    std::optional<GpuTarget> target = node_.config.target;
    if (!target && gpu_) target = gpu_->target;
    for (const std::string& other : leaders_.all_gather(gpu_ ? nlohmann::json(gpu_->target).dump() : "")) {
      if (!target && !other.empty()) target = nlohmann::json::parse(other).get<GpuTarget>();
    }
    if (!target) {
      node_.journal.fail("target",
                         "there is no GPU to build for; name one with --target or gemm.target: h100, h200, h20, b200, "
                         "or its architecture and SM count, such as sm_90:114",
                         Fault::usage);
    }
    target_ = target.value_or(GpuTarget());
    return target.has_value();
  }

  bool record() {
    node_.journal.progress(fmt::format("record: {}", counted(std::ssize(plan_.shapes), "shape")));
    return everywhere([&] {
      recording_ = record_kernels(node_, plan_, target_);
      stock_.emplace(node_, recording_.kernels);
      node_.journal.pass(
          "record", fmt::format("DeepGEMM {} on {} needs {} for {}", recording_.version, target_.text(),
                                counted(std::ssize(recording_.kernels), "kernel"), counted(recording_.calls, "call")));
    });
  }

  void gather_cubins(const Communicator& group) {
    const int64_t stored = stock_->take_from_store(group);
    const int64_t built = leaders_.all_reduce(farm_kernels(node_, group, recording_.kernels, *stock_), Reduction::sum);
    stock_->exchange(group);
    Journal& journal = node_.journal;
    journal.count("gemm.kernels_from_store", stored);
    if (leaders_.rank() != 0) return;
    journal.count("gemm.calls", recording_.calls);
    journal.count("gemm.kernels", std::ssize(recording_.kernels));
    journal.state("gemm.target", target_);
    journal.state("gemm.summary", fmt::format("{} for {}: {} built, {} from the store",
                                              counted(std::ssize(recording_.kernels), "kernel"),
                                              counted(recording_.calls, "call"), built, stored));
  }

  void launch() const {
    if (!gpu_) return node_.journal.skip(kLaunchCheck, "this node has no GPU");
    if (gpu_->target.capability != target_.capability || gpu_->target.sms != target_.sms) {
      return node_.journal.warn(
          "target", fmt::format("the kernels are for {}, but this node's GPU is {}; none was launched", target_.text(),
                                gpu_->target.text()));
    }
    node_.journal.progress("launch");
    launch_kernels(node_, *gpu_, recording_.kernels, plan_.m_values.back());
  }

  void save() const {
    if (!stock_->save_to_store()) node_.journal.warn("store", "the store is read-only, so the kernels are not in it");
  }

  const GemmNode& node_;
  const GemmPlan& plan_;
  const Communicator& leaders_;
  std::optional<PresentGpu> gpu_;
  GpuTarget target_;
  Recording recording_;
  std::optional<Stock> stock_;
};

void announce(const GemmNode& node, const GemmPlan& plan) {
  for (const std::string& note : plan.notes) echo_line("preheat", note);
  node.journal.pass("shapes", fmt::to_string(fmt::join(plan.notes, "; ")));
  node.journal.count("gemm.shapes", std::ssize(plan.shapes));
  node.journal.state("gemm.cache_dir", node.cache_dir.string());
  for (const char* figure : {"gemm.calls", "gemm.kernels", "gemm.kernels_built"}) node.journal.count(figure, 0);
}

}  // namespace

void warm_deep_gemm(const PhaseContext& context, const RunFolder& folder) {
  const Cluster& cluster = context.cluster;
  GemmNode node(context, folder, cpus_of_node(cluster.node()));
  if (!cluster.leads_node() || !cluster.leaders().all(node.attempt([&] { node.prepare(); }))) return;
  const GemmPlan plan = plan_gemm(node.config);
  if (cluster.rank() == 0) announce(node, plan);
  if (!plan.shapes.empty()) DerivedKernels(node, plan).warm();
  run_fallbacks(node);
}

}  // namespace preheat
