#include <ATen/ATen.h>

#include "preheat/stage/training_step.hpp"
#include "test_rank.hpp"

namespace preheat {
namespace {

/// The decoder's training step, for a test to alter before it is captured.
class DecoderCapture : public testing::Test, public TestRank {
 protected:
  DecoderCapture() : TestRank(mixed_layout() + "model: {hidden_size: 16, vocab_size: 32}\nbatch: {seq_len: 4}") {}

  ShardedModel model{*config.model, cluster, device};
  AdamW optimizer{model.weights(), model.device()};
  GraphSubject subject = training_step(model, optimizer, step_shape(config.batch, cluster.grid()));
};

TEST_F(DecoderCapture, RestoresTheStateAndGivesAGraphThatTrains) {
  const StateDigest before = digest(subject.state(), at::kCPU);
  const std::unique_ptr<Graph> graph = capture_checked(subject, cluster.world(), journal);
  ASSERT_NE(graph, nullptr) << outcomes().back();
  EXPECT_EQ(digest(subject.state(), at::kCPU), before);

  optimizer.set_rate(0.02);
  graph->replay();
  const auto first_loss = model.loss().item<double>();
  for (int step = 0; step < 5; ++step) graph->replay();
  if (model.stages().back().last()) {
    EXPECT_LT(model.loss().item<double>(), 0.9 * first_loss);
  }
}

TEST_F(DecoderCapture, ABakedLearningRateFailsItsRank) {
  double rate = 0;
  if (is_last()) {
    subject.prepare = [&, prepare = subject.prepare](int round) {
      prepare(round);
      rate = round < 2 ? 0.01 : 0.02;  // right for the first replay
    };
    subject.body = [&, body = subject.body] {
      optimizer.set_rate(rate);
      body();
    };
  }
  const StateDigest before = digest(subject.state(), at::kCPU);
  EXPECT_EQ(capture_checked(subject, cluster.world(), journal), nullptr);
  expect_failure("graph replay", {world_size() - 1}, "replay 2 differs from eager in ");
  EXPECT_EQ(digest(subject.state(), at::kCPU), before);
}

/// A body that is small enough to write a bug into: total += the sum over ranks of input.
class SmallCapture : public testing::Test, public TestRank {
 protected:
  SmallCapture() : TestRank("") {}

  void add_up(const at::Tensor& part, Reduction reduction = Reduction::sum) {
    const at::Tensor sum = part.clone();
    everyone.all_reduce(sum, reduction);
    total.add_(sum);
  }

  void expect_last_rank_fails(const std::string& check, const std::string& text) {
    EXPECT_EQ(capture_checked(subject, cluster.world(), journal), nullptr);
    expect_failure(check, {world_size() - 1}, text);
    EXPECT_TRUE(total.equal(at::zeros({4})));
  }

  TensorGroup everyone{"the world", device.connect(cluster.world().duplicate())};
  at::Tensor input = at::zeros({4});
  at::Tensor total = at::zeros({4});
  int round = 0;
  GraphSubject subject{.name = "sum",
                       .key = {{"tokens", 4}},
                       .prepare = [this](int next) { input.fill_((round = next) + 1); },
                       .body = [this] { add_up(input); },
                       .state = [this] { return NamedTensors{{"input", input}, {"total", total}}; },
                       .groups = {everyone}};
};

TEST_F(SmallCapture, RandomValuesReplayAsEagerDrawsThem) {
  subject.body = [this] { add_up(input * at::rand({4})); };
  const uint64_t before = RandomState(at::kCPU).digest();
  EXPECT_NE(capture_checked(subject, cluster.world(), journal), nullptr) << outcomes().back();
  EXPECT_EQ(RandomState(at::kCPU).digest(), before);
}

TEST_F(SmallCapture, ABakedScalarFailsOnlyItsRankThoughItSpoilsAll) {
  if (is_last()) subject.body = [this] { add_up(input * round); };
  expect_last_rank_fails("graph replay", "sum {tokens: 4}: replay 1 differs from eager");
}

TEST_F(SmallCapture, AHostBranchFails) {
  if (is_last()) subject.body = [this] { add_up(round == 2 ? -input : input); };
  expect_last_rank_fails("graph replay", "replay 2 differs from eager");
}

TEST_F(SmallCapture, AHostSyncFails) {
  if (is_last()) subject.body = [this] { add_up(input * input.sum().item<double>()); };
  expect_last_rank_fails("graph capture", ".item()");
}

TEST_F(SmallCapture, ARebindingOfAnInputFailsBeforeAnyRankReplays) {
  if (is_last()) subject.prepare = [this](int next) { input = at::full({4}, next + 1.0); };
  expect_last_rank_fails("graph replay", "freed or rebound");
}

TEST_F(SmallCapture, StateThatTheHostWritesFails) {
  subject.body = [this] {
    add_up(input);
    if (is_last()) *input.data_ptr<float>() += 1;
  };
  expect_last_rank_fails("graph capture", "capture changed input");
}

TEST_F(SmallCapture, NotANumberIsNoProof) {
  subject.body = [this] {
    add_up(input);
    if (is_last()) total.mul_(std::nan(""));
  };
  expect_last_rank_fails("graph replay", "total is not finite");
}

TEST_F(SmallCapture, AnExtraCollectiveFailsBeforeAnyRankReplays) {
  if (world_size() == 1) GTEST_SKIP() << "needs peers";
  subject.body = [this] {
    add_up(input);
    if (is_last() && Graph::capturing() != nullptr) add_up(input);
  };
  expect_last_rank_fails("graph collectives", "call 2 is an all-reduce (sum) of 4 Float in the world in the capture");
}

TEST_F(SmallCapture, AnotherReductionThanThePeersFails) {
  if (world_size() < 4) GTEST_SKIP() << "needs a majority";
  device.tampering.all_reduce = [](Collectives& real, DeviceSpan values, Reduction) {
    real.all_reduce(values, Reduction::sum);  // the eager run must stay within what MPI defines
  };
  if (is_last()) subject.body = [this] { add_up(input, Reduction::max); };
  expect_last_rank_fails("graph collectives", "(max) of 4 Float in the world, meets an all-reduce (sum)");
}

TEST_F(SmallCapture, AnotherKeyThanThePeersFails) {
  if (world_size() < 4) GTEST_SKIP() << "needs a majority";
  if (is_last()) subject.key["tokens"] = 8;
  expect_last_rank_fails("graph key", "rank 0 is about to capture sum {tokens: 4}");
}

TEST_F(SmallCapture, AnExceptionInAnEagerRunLeavesTheStateAsItWas) {
  subject.body = [this] {
    add_up(input);
    throw std::domain_error("a bug");
  };
  EXPECT_THROW(capture_checked(subject, cluster.world(), journal), std::domain_error);
  EXPECT_TRUE(total.equal(at::zeros({4})));
}

}  // namespace
}  // namespace preheat
