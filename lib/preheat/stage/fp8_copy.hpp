#pragma once

#include <ATen/core/Tensor.h>

namespace preheat {

/// A weight in float8_e4m3fn with one scale. Its tensors never move, so graphs can read and refresh it.
struct Fp8Copy {
  /// All zeros until the first refresh.
  explicit Fp8Copy(const at::Tensor& weight);

  /// Scales the weight's largest magnitude to FP8's.
  void refresh_exact(const at::Tensor& weight) const;
  /// Takes the scale from the magnitude that the refresh before saw, and clamps whatever has outgrown it.
  void refresh_delayed(const at::Tensor& weight) const;
  /// The copy in the weight's type. Its gradient goes to the weight unchanged.
  at::Tensor stand_in_for(const at::Tensor& weight) const;

  at::Tensor values;
  at::Tensor scale;    ///< What `values` must be multiplied by.
  at::Tensor largest;  ///< The weight's largest magnitude at the last refresh.
};

}  // namespace preheat
