#include "preheat/health/gpus.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdlib>
#include <sstream>

#include "preheat/health/majority.hpp"
#include "preheat/process/nvml.hpp"
#include "preheat/report/folding.hpp"

namespace preheat {
namespace {

/// The GPUs that CUDA_VISIBLE_DEVICES lists, by index or by the start of a UUID. A list that names anything else, such
/// as MIG instances, is in terms that NVML does not share, and then all count.
std::vector<Gpu> visible_among(const std::vector<Gpu>& all) {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) return all;
  std::vector<Gpu> visible;
  std::istringstream words(list);
  for (std::string word; std::getline(words, word, ',') && word != "-1";) {
    const auto gpu = std::ranges::find_if(all, [&](const Gpu& each) {
      return word == std::to_string(each.index) || (word.starts_with("GPU-") && each.uuid.starts_with(word));
    });
    if (gpu == all.end()) return all;
    visible.push_back(*gpu);
  }
  return visible;
}

std::string memory_problem(const Gpu& gpu) {
  if (gpu.repair_failed) return "could not remap a bad memory row, and needs replacing";
  if (gpu.uncorrected_errors > 0) {
    return fmt::format("has had {} uncorrected ECC errors, and needs a reset", gpu.uncorrected_errors);
  }
  return gpu.repair_pending ? "has bad memory that stays in use until a reset" : "";
}

std::vector<std::string> own_problems(const std::vector<Gpu>& gpus) {
  std::vector<std::string> problems;
  for (const Gpu& gpu : gpus) {
    if (!gpu.error.empty()) {
      problems.push_back(fmt::format("GPU {} does not answer: {}", gpu.index, gpu.error));
    } else if (const std::string problem = memory_problem(gpu); !problem.empty()) {
      problems.push_back(fmt::format("GPU {} ({}) {}", gpu.index, gpu.uuid, problem));
    }
  }
  return problems;
}

/// This node's GPUs that an earlier node, or this one, has already listed. Collective.
std::vector<std::string> repeated_gpus(const Cluster& cluster, const std::vector<Gpu>& gpus) {
  std::string own = cluster.host();
  for (const Gpu& gpu : gpus) own += ' ' + gpu.uuid;
  const std::vector<std::string> lists = cluster.leaders().all_gather(own);
  std::map<std::string, std::string> owners;
  std::vector<std::string> problems;
  for (int node = 0; node <= cluster.leaders().rank(); ++node) {
    std::istringstream words(lists[node]);
    std::string host;
    words >> host;
    for (std::string uuid; words >> uuid;) {
      const auto [owner, first] = owners.try_emplace(uuid, host);
      if (first || node != cluster.leaders().rank()) continue;
      problems.push_back(
          fmt::format("{} is listed twice, here and on {}; two ranks cannot share a GPU", uuid, owner->second));
    }
  }
  return problems;
}

}  // namespace

void check_gpus(const PhaseContext& context) {
  Journal& journal = context.journal;
  if (context.config.device == DeviceChoice::cpu) return;
  std::vector<Gpu> gpus;
  std::vector<std::string> problems;
  try {
    gpus = visible_among(query_gpus().gpus);
    problems = own_problems(gpus);
  } catch (const std::runtime_error& error) {
    problems.push_back(fmt::format("the NVIDIA driver does not work: {}", error.what()));
  }
  std::ranges::copy(repeated_gpus(context.cluster, gpus), std::back_inserter(problems));

  if (!gpus.empty() && context.device.name() == "cpu") {
    journal.warn("device", "the node has GPUs, but only its CPUs are tested; set device to cuda to see why, or to cpu");
  }

  // Only fewer is a fault: GPUs fall off the bus, and none appear on it.
  std::vector<int64_t> counts = value_of_each(context.cluster.leaders(), std::ssize(gpus));
  std::ranges::sort(counts, std::greater());
  const Majority usual = find_majority(counts);
  const bool fewer = std::ssize(gpus) < usual.value;
  const std::string shortage = fmt::format("the node has {}, and {} of {} nodes have {}",
                                           counted(std::ssize(gpus), "GPU"), usual.count, counts.size(), usual.value);

  if (!problems.empty()) {
    journal.fail("gpus", fmt::to_string(fmt::join(problems, "; ")));
  } else if (fewer && std::ssize(gpus) < context.cluster.node().size()) {
    journal.fail("gpus", fmt::format("{}; its {} ranks need one each", shortage, context.cluster.node().size()));
  } else if (fewer) {
    journal.warn("gpus", shortage);
  } else if (gpus.empty()) {
    journal.skip("gpus", "NVML shows none");
  } else if (const auto exposed = std::ranges::count_if(gpus, &Gpu::ecc_off); exposed > 0) {
    journal.warn("gpus", fmt::format("ECC is off on {} of {} GPUs, so memory errors go unseen", exposed, gpus.size()));
  } else {
    journal.pass("gpus", fmt::format("{} distinct, with no uncorrected ECC errors", gpus.size()));
  }
}

}  // namespace preheat
