#pragma once

#include <string>
#include <vector>

#include "preheat/config/gemm.hpp"

namespace preheat {

/// The shapes that SGLang's own warmup script derives. Only DeepSeek's family has any.
std::vector<GemmShape> core_shapes(const GemmModel& model);

/// The shapes of the model's layers as SGLang shards them, whether or not it sends them to DeepGEMM.
std::vector<GemmShape> serving_shapes(const GemmModel& model);

/// SGLang gives a dense product of any other size to Triton.
constexpr bool reaches_deep_gemm(const GemmShape& shape) {
  return shape.kind != GemmKind::normal || (shape.n % 64 == 0 && shape.k % 128 == 0);
}

}  // namespace preheat
