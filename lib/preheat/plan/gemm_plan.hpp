#pragma once

#include <string>
#include <vector>

#include "preheat/config/gemm.hpp"

namespace preheat {

/// What the gemm phase will ask of DeepGEMM.
struct GemmPlan {
  std::vector<GemmShape> shapes;  ///< Distinct, in the order in which they first appear.
  std::vector<int64_t> m_values;
  std::vector<std::string> notes;  ///< For each model: what it adds, what was merged, and what is left out.
};

/// Throws UsageError for a model that has shapes, but none in the chosen set.
GemmPlan plan_gemm(const GemmConfig& config);

/// Whether the model is handed to the fallback command.
bool takes_fallback(const GemmModel& model);

/// "Preheat does not derive the kernels of the attention indexer"; empty if it derives all.
std::string what_is_underived(const GemmModel& model);

std::vector<std::string> plan_lines(const GemmPlan& plan);
nlohmann::json plan_json(const GemmPlan& plan);

}  // namespace preheat
