// A data-parallel trainer that captures every graph before its first step, and then only replays.
//
//   mpirun -n 2 trainer trainer.yaml [key.path=value ...]
//
// The model predicts a token from the `context` tokens before it. The text counts upwards, from random starts.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <preheat/trainer.hpp>

#include <cmath>
#include <cstdio>
#include <map>
#include <string>
#include <vector>

namespace {

constexpr int64_t kVocabulary = 32;
constexpr int64_t kWidth = 64;
constexpr double kMomentum = 0.8;

class Trainer {
 public:
  explicit Trainer(const preheat::TrainingRank& rank) : rank_(rank), graphs_(rank) {
    // A graph reads its inputs from fixed addresses, so each key gets its buffer now.
    for (const preheat::GraphKey& key : rank.keys()) {
      texts_[key] = at::zeros({key.at("tokens"), key.at("context") + 1}, at::dtype(at::kLong).device(rank.device()));
    }
    weights_.requires_grad_().mutable_grad() = at::zeros_like(velocity_);
    graphs_.define(
        {.name = "microbatch", .body = [this](const preheat::GraphKey& key) { accumulate(texts_.at(key)); }});
    graphs_.define({.name = "optimizer",
                    .kind = preheat::GraphKind::optimizer,
                    .body = [this](const preheat::GraphKey&) { update(); }});
  }

  void warm_up() {
    graphs_.warm_up(
        {.step = [this](const preheat::Step& planned) { step(planned); }, .state = [this] { return state(); }});
  }

  /// Host code lives here, around the graphs: whatever changes from step to step is written into their tensors.
  void step(const preheat::Step& step) {
    loss_.zero_();
    share_.fill_(1 / static_cast<double>(step.microbatches * rank_.dp().size()));
    rate_.fill_(1 / std::sqrt(1 + static_cast<double>(step.number) / 20));
    const at::Generator random = at::detail::createCPUGenerator(step.number * rank_.dp().size() + rank_.dp().rank());
    at::Tensor& text = texts_.at(step.key);
    for (int64_t microbatch = 0; microbatch < step.microbatches; ++microbatch) {
      const at::Tensor starts = at::randint(kVocabulary, {text.size(0), 1}, random, at::kLong);
      rank_.dp().finish();  // a copy from the host would wait for the device with no deadline
      text.copy_((starts + at::arange(text.size(1))) % kVocabulary);
      graphs_.run("microbatch", step.key);
    }
    graphs_.run("optimizer");
  }

  double loss() const {
    rank_.dp().finish();  // unlike item() alone, this wait has a deadline
    return loss_.item<double>();
  }

  int64_t graphs() const { return graphs_.captured(); }

 private:
  void accumulate(const at::Tensor& text) const {
    const at::Tensor letters = (text.unsqueeze(-1) == at::arange(kVocabulary, text.options())).to(at::kFloat);
    const at::Tensor hidden = letters.slice(1, 0, -1).sum(1).mm(weights_[0]).tanh();
    const at::Tensor scores = hidden.mm(weights_[1].t()).log_softmax(-1);
    const at::Tensor loss = -(scores * letters.select(1, -1)).sum(-1).mean() * share_;
    loss.backward();
    loss_.add_(loss.detach());
  }

  void update() const {
    const at::Tensor& gradient = weights_.grad();
    rank_.dp().all_reduce(gradient);
    rank_.dp().all_reduce(loss_);
    weights_.detach().sub_(velocity_.mul_(kMomentum).add_(gradient) * rate_);
    gradient.zero_();
  }

  preheat::NamedTensors state() const {
    preheat::NamedTensors all = {{"weights", weights_},   {"gradient", weights_.grad()},
                                 {"velocity", velocity_}, {"rate", rate_},
                                 {"share", share_},       {"loss", loss_}};
    for (const auto& [key, text] : texts_) all["text " + preheat::key_text(key)] = text;
    return all;
  }

  const preheat::TrainingRank& rank_;
  at::Tensor weights_ =
      (0.1 * at::randn({2, kVocabulary, kWidth}, at::detail::createCPUGenerator(0))).to(rank_.device());
  at::Tensor velocity_ = at::zeros_like(weights_);
  at::Tensor rate_ = at::zeros({}, rank_.device());
  at::Tensor share_ = at::zeros_like(rate_);
  at::Tensor loss_ = at::zeros_like(rate_);
  std::map<preheat::GraphKey, at::Tensor> texts_;
  preheat::StepGraphs graphs_;
};

void train(const std::string& config, const std::vector<std::string>& overrides) {
  const preheat::TrainingRank rank(config, overrides);
  Trainer trainer(rank);
  trainer.warm_up();
  const bool prints = rank.index() == 0;
  if (prints) std::printf("captured and proved %ld graphs on %s\n", trainer.graphs(), rank.device().str().c_str());
  for (int64_t number = 0; number < rank.steps(); ++number) {
    const preheat::Step step = rank.step(number);
    trainer.step(step);
    if (number % 10 != 0 && number + 1 != rank.steps()) continue;
    const double loss = trainer.loss();
    if (!prints) continue;
    std::printf("step %ld: %ld x %s, loss %.4f\n", number, step.microbatches, preheat::key_text(step.key).c_str(),
                loss);
  }
  if (prints) std::printf("trained %ld steps by replay\n", rank.steps());
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc < 2) throw preheat::UsageError("usage: trainer CONFIG [key.path=value ...]");
    train(argv[1], {argv + 2, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "trainer: %s\n", error.what());
    return dynamic_cast<const preheat::UsageError*>(&error) != nullptr ? 2 : 1;
  }
}
