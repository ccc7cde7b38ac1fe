#pragma once

#include <ATen/core/Tensor.h>

namespace preheat {

/// Causal attention of `queries` [batch, head, position, head_dim], which begin at position `first`, over `keys` and
/// `values` [batch, kv head, every position, head_dim]. A query sees `window` keys, its own included; 0 is all.
///
/// It is made of plain products, because the backward passes of the fused GPU kernels add in no fixed order, and a
/// replay must be bit-equal to eager.
at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values, int64_t first,
                  int64_t window, double scale);

}  // namespace preheat
