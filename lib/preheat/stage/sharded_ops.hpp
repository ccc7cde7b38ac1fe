#pragma once

// The differentiable operations from which the sharded layers are made.

#include <ATen/core/Tensor.h>

#include "preheat/capture/tensor_group.hpp"
#include "preheat/plan/model_weights.hpp"

namespace preheat {

/// Marks a value that all ranks hold and each uses for its own part. Its gradient is summed over the group.
at::Tensor fan_out(const at::Tensor& shared, const TensorGroup& group);

/// Sums the ranks' parts into a value that all hold. Its gradient passes unchanged.
at::Tensor sum_parts(const at::Tensor& part, const TensorGroup& group);

/// Joins the ranks' parts along a dimension. Each part's gradient is summed over the ranks that used it.
at::Tensor gather_parts(const at::Tensor& part, int64_t dim, const TensorGroup& group);

/// Marks the shard of a weight that other ranks may hold copies of. Its gradient is summed over those copies.
at::Tensor fan_out_shard(const at::Tensor& shard, const WeightSpec& spec, const TensorGroup& group);

/// The table's rows. Its gradient is a product, since the GPU kernels that scatter one may add in any order.
at::Tensor look_up(const at::Tensor& table, const at::Tensor& rows);

/// `values`, whose gradient goes to `original` unchanged.
at::Tensor straight_through(const at::Tensor& original, const at::Tensor& values);

/// `input` times the transpose of `weight`.
at::Tensor project(const at::Tensor& input, const at::Tensor& weight);

}  // namespace preheat
