#include "preheat/stage/fp8_copy.hpp"

#include <ATen/ATen.h>

#include "preheat/stage/sharded_ops.hpp"

namespace preheat {
namespace {

constexpr double kLargestFp8 = 448;  // the format has no infinity: beyond this comes NaN
constexpr double kSmallestMagnitude = 1e-12;
constexpr double kRoomToGrow = 1.25;

void quantize(const Fp8Copy& copy, const at::Tensor& weight, const at::Tensor& magnitude) {
  copy.scale.copy_(magnitude.clamp_min(kSmallestMagnitude) / kLargestFp8);
  copy.values.copy_((weight.detach().to(at::kFloat) / copy.scale).clamp(-kLargestFp8, kLargestFp8));
}

}  // namespace

Fp8Copy::Fp8Copy(const at::Tensor& weight)
    : values(at::zeros(weight.sizes(), weight.options().dtype(at::kFloat8_e4m3fn))),
      scale(at::zeros({}, weight.options().dtype(at::kFloat))),
      largest(at::zeros_like(scale)) {}

void Fp8Copy::refresh_exact(const at::Tensor& weight) const {
  largest.copy_(weight.detach().abs().amax());
  quantize(*this, weight, largest);
}

void Fp8Copy::refresh_delayed(const at::Tensor& weight) const {
  quantize(*this, weight, largest * kRoomToGrow);
  largest.copy_(weight.detach().abs().amax());
}

at::Tensor Fp8Copy::stand_in_for(const at::Tensor& weight) const {
  return straight_through(weight, (values.to(at::kFloat) * scale).to(weight.scalar_type()));
}

}  // namespace preheat
