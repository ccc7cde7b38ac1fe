#include "preheat/plan/gemm_plan.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <map>
#include <set>

#include "preheat/config/error.hpp"
#include "preheat/plan/gemm_shapes.hpp"
#include "preheat/plan/gemm_sweep.hpp"

namespace preheat {
namespace {

/// The plan's shapes, and who first asked for each.
class ShapeUnion {
 public:
  explicit ShapeUnion(GemmPlan& plan) : plan_(plan) {}

  void add(const std::string& source, const std::vector<GemmShape>& shapes) {
    std::map<std::string, int> merged;
    const std::set<GemmShape> distinct(shapes.begin(), shapes.end());
    for (const GemmShape& shape : distinct) {
      if (const auto owner = owners_.find(shape); owner != owners_.end()) ++merged[owner->second];
    }
    for (const GemmShape& shape : shapes) {
      if (owners_.emplace(shape, source).second) plan_.shapes.push_back(shape);
    }
    std::string note = fmt::format("{}: {} shape{}", source, distinct.size(), distinct.size() == 1 ? "" : "s");
    for (const auto& [owner, count] : merged) note += fmt::format(", {} merged with those of {}", count, owner);
    plan_.notes.push_back(std::move(note));
  }

 private:
  GemmPlan& plan_;
  std::map<GemmShape, std::string> owners_;
};

void add_model(GemmPlan& plan, ShapeUnion& all, const GemmModel& model, const GemmConfig& config) {
  const auto note = [&](const std::string& text) { plan.notes.push_back(fmt::format("{}: {}", model.text(), text)); };
  const Architecture& architecture = model.architecture;
  if (architecture.family != Architecture::Family::unknown) {
    std::vector<GemmShape> shapes = config.core ? core_shapes(model) : std::vector<GemmShape>();
    if (!config.serving && shapes.empty()) {
      throw UsageError(fmt::format("gemm.shapes is core, but only DeepSeek's family has a core set, and {} is a {}; "
                                   "use serving or all",
                                   model.name, architecture.name),
                       "gemm.shapes");
    }
    std::vector<std::string> for_triton;
    for (const GemmShape& shape : config.serving ? serving_shapes(model) : std::vector<GemmShape>()) {
      reaches_deep_gemm(shape) ? shapes.push_back(shape) : for_triton.push_back(shape.text());
    }
    all.add(model.text(), shapes);
    if (!for_triton.empty()) note(fmt::format("SGLang does not give DeepGEMM {}", fmt::join(for_triton, ", ")));
    if (!architecture.block_fp8)
      note("its weights are not block FP8, so only an FP8 checkpoint will use these kernels");
  }
  const std::string underived = what_is_underived(model);
  if (takes_fallback(model)) {
    note(underived.empty() ? "takes the fallback" : underived + ", so it takes the fallback");
  } else if (!underived.empty()) {
    note(underived + ", and its fallback is off");
  }
}

}  // namespace

GemmPlan plan_gemm(const GemmConfig& config) {
  GemmPlan plan{.m_values = m_values(config.fast, config.chunked_prefill_size)};
  ShapeUnion all(plan);
  for (const GemmModel& model : config.models) add_model(plan, all, model, config);
  if (!config.shapes.empty()) all.add("gemm.shapes", config.shapes);
  return plan;
}

bool takes_fallback(const GemmModel& model) {
  return model.fallback == FallbackUse::automatic ? !model.architecture.underived.empty()
                                                  : model.fallback != FallbackUse::never;
}

std::string what_is_underived(const GemmModel& model) {
  const std::vector<std::string>& parts = model.architecture.underived;
  return parts.empty() ? "" : fmt::format("Preheat does not derive the kernels of {}", fmt::join(parts, " or "));
}

std::vector<std::string> plan_lines(const GemmPlan& plan) {
  std::vector<std::string> lines = {fmt::format(
      "gemm: {} values of M up to {}, for each of these shapes:", plan.m_values.size(), plan.m_values.back())};
  for (const GemmShape& shape : plan.shapes) lines.push_back("  " + shape.text());
  lines.insert(lines.end(), plan.notes.begin(), plan.notes.end());
  return lines;
}

nlohmann::json plan_json(const GemmPlan& plan) {
  return {{"shapes", plan.shapes},
          {"m_count", plan.m_values.size()},
          {"m_max", plan.m_values.back()},
          {"notes", plan.notes}};
}

}  // namespace preheat
