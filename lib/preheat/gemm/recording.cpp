#include "preheat/gemm/recording.hpp"

#include <fmt/format.h>

#include <sstream>

#include "preheat/gemm/failure.hpp"
#include "preheat/gemm/worker.hpp"

namespace preheat {
namespace {

/// The placeholder that the stand-in for nvcc wrote is the job itself.
Kernel read_placeholder(const fs::path& file, const fs::path& cache) {
  Kernel kernel{.cubin = file.lexically_relative(cache)};
  std::istringstream parts(read_file(file));
  std::getline(parts, kernel.job, '\0');
  std::getline(parts, kernel.source, '\0');
  for (std::string flag; std::getline(parts, flag, '\0');) kernel.flags.push_back(flag);
  if (!is_within(file, cache) || kernel.entry().empty() || kernel.job.size() != 32 || kernel.source.empty()) {
    throw GemmFailure("record", fmt::format("DeepGEMM loaded {}, which it did not get from the compiler that it was "
                                            "given; this release is unsupported, so set gemm.fallback.use to only",
                                            file.string()));
  }
  for (const fs::path& sibling : fs::directory_iterator(file.parent_path())) kernel.files.push_back(sibling.filename());
  return kernel;
}

}  // namespace

std::string Kernel::text() const {
  return fmt::format("{} (for {} at M={})", entry().filename().string(), call.shape.text(), call.m);
}

Recording record_kernels(const GemmNode& node, const GemmPlan& plan, const GpuTarget& target) {
  const fs::path cache = node.scratch / "throwaway";
  const nlohmann::json task = {{"shapes", plan.shapes}, {"m_values", plan.m_values}, {"rows", plan.m_values.back()}};
  const Environment variables = on_declared_gpu(node, target, with_stand_in(node, "record", cache));
  const nlohmann::json answer = GemmWorker(node, "record", "sweep", task, variables).answer();

  Recording recording{.version = answer.at("version"), .calls = answer.at("calls")};
  for (const nlohmann::json& loaded : answer.at("kernels")) {
    Kernel& kernel = recording.kernels.emplace_back(read_placeholder(loaded.at("file").get<std::string>(), cache));
    kernel.call = loaded.at("call");
  }
  if (recording.kernels.empty()) {
    throw GemmFailure("record", fmt::format("DeepGEMM {} loaded no kernel in {} calls; this release is unsupported, so "
                                            "set gemm.fallback.use to only",
                                            recording.version, recording.calls));
  }
  return recording;
}

void to_json(nlohmann::json& out, const GemmCall& call) {
  out = {{"shape", call.shape}, {"m", call.m}, {"alignment", call.alignment}};
}

void from_json(const nlohmann::json& in, GemmCall& call) { call = {in.at("shape"), in.at("m"), in.at("alignment")}; }

}  // namespace preheat
