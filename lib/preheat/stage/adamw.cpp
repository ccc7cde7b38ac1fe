#include "preheat/stage/adamw.hpp"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

namespace preheat {
namespace {

constexpr double kMeanDecay = 0.9;
constexpr double kVarianceDecay = 0.95;
constexpr double kWeightDecay = 0.1;
constexpr double kEpsilon = 1e-8;

}  // namespace

AdamW::AdamW(std::vector<ShardedWeight> weights, at::Device device)
    : weights_(std::move(weights)),
      rate_(at::zeros({}, at::dtype(at::kFloat).device(device))),
      steps_(at::zeros_like(rate_)) {
  for (const ShardedWeight& weight : weights_) {
    means_.push_back(at::zeros_like(weight.values));
    variances_.push_back(at::zeros_like(weight.values));
  }
}

void AdamW::set_rate(double rate) { rate_.fill_(rate); }

void AdamW::step() {
  const at::NoGradGuard no_grad;
  steps_.add_(1);
  if (weights_.empty()) return;
  std::vector<at::Tensor> values;
  std::vector<at::Tensor> gradients;
  for (const ShardedWeight& weight : weights_) {
    values.push_back(weight.values);
    gradients.push_back(weight.values.grad());
  }
  at::_fused_adamw_(values, gradients, means_, variances_, {}, std::vector(values.size(), steps_), rate_, kMeanDecay,
                    kVarianceDecay, kWeightDecay, kEpsilon, /*amsgrad=*/false, /*maximize=*/false);
}

NamedTensors AdamW::state() const {
  NamedTensors state = {{"the learning rate", rate_}, {"the step count", steps_}};
  for (size_t i = 0; i < weights_.size(); ++i) {
    state[weights_[i].spec.name + ".mean"] = means_[i];
    state[weights_[i].spec.name + ".variance"] = variances_[i];
  }
  return state;
}

}  // namespace preheat
