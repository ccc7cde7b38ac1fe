#include "preheat/stage/attention.hpp"

#include <ATen/ATen.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "preheat/plan/model_run.hpp"

namespace preheat {

at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values, int64_t first,
                  int64_t window, double scale) {
  // [batch, kv head, the heads that share it, position, head_dim]
  const at::Tensor grouped = (queries.to(at::kFloat) * scale).unflatten(1, {keys.size(1), -1});
  const at::Tensor wide_keys = keys.to(at::kFloat);
  const at::Tensor wide_values = values.to(at::kFloat);
  const at::TensorOptions positions = queries.options().dtype(at::kLong);
  std::vector<at::Tensor> bands;
  int64_t end = first;
  for (const at::Tensor& band : grouped.split(kAttentionBand, 3)) {
    const int64_t start = std::exchange(end, end + band.size(3));
    const int64_t oldest = window > 0 ? std::max<int64_t>(0, start - window + 1) : 0;
    const at::Tensor distance = at::arange(start, end, positions).unsqueeze(1) - at::arange(oldest, end, positions);
    const at::Tensor hidden = window > 0 ? (distance < 0) | (distance >= window) : distance < 0;
    const at::IntArrayRef rows = band.sizes().slice(2, 2);
    const at::Tensor scores = at::matmul(band.flatten(2, 3), wide_keys.slice(2, oldest, end).mT()).unflatten(2, rows);
    const at::Tensor shares = scores.masked_fill(hidden, -std::numeric_limits<double>::infinity()).softmax(-1);
    bands.push_back(at::matmul(shares.flatten(2, 3), wide_values.slice(2, oldest, end)).unflatten(2, rows));
  }
  return at::cat(bands, 3).flatten(1, 2).to(queries.scalar_type());
}

}  // namespace preheat
