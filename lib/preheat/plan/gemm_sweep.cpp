#include "preheat/plan/gemm_sweep.hpp"

#include <algorithm>
#include <numeric>
#include <set>

namespace preheat {

std::vector<int64_t> m_values(bool fast, int64_t chunked_prefill_size) {
  if (!fast) {
    std::vector<int64_t> all(std::clamp<int64_t>(2 * chunked_prefill_size, 16384, 131072));
    std::iota(all.begin(), all.end(), 1);
    return all;
  }
  const int64_t last = std::min<int64_t>(chunked_prefill_size, 32768);
  std::set<int64_t> sampled = {last};
  for (int64_t m = 1; m <= 1024; ++m) sampled.insert(m);
  for (int64_t base = 1024; base < last; base *= 2) {
    for (int64_t m = base; m < 2 * base; m += base / 512) sampled.insert(m);
  }
  return {sampled.begin(), sampled.end()};
}

int64_t gemm_bytes(const GemmShape& shape, int64_t m) {
  const int64_t inputs_and_output = m * shape.k + 2 * m * shape.n;
  const int64_t weights = shape.groups * shape.n * shape.k;
  if (shape.kind == GemmKind::masked) return shape.groups * (inputs_and_output + 4) + weights;
  return inputs_and_output + weights + (shape.kind == GemmKind::contig ? 4 * m : 0);
}

int64_t capped_m(const GemmShape& shape, int64_t max_m, int64_t free_bytes) {
  while (max_m > 4096 && gemm_bytes(shape, max_m) > free_bytes) max_m /= 2;
  return max_m;
}

}  // namespace preheat
