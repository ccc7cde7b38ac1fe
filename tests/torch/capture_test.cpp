// The public API and the capture protocol, on a model that is small enough to write a bug into.

#include <ATen/ATen.h>

#include "toy_trainer.hpp"

namespace preheat {
namespace {

using testing::HasSubstr;

class Toy : public testing::Test, public TestRank {
 protected:
  explicit Toy(const std::string& yaml = toy_config()) : TestRank(yaml) {}

  /// Every rank must get the same failure, and be left with the state that it had. Where `peers` is given, a fault can
  /// only be told by a majority: then with two ranks, both are at fault.
  void expect_caught(const std::string& check, const std::string& graph, const std::string& text, bool peers = false) {
    const bool tie = peers && world_size() == 2;
    const int culprit = tie ? 0 : world_size() - 1;
    const StateDigest before = digest(toy.state(), test_device());
    try {
      toy.graphs.warm_up(toy.training);
      ADD_FAILURE() << "the warmup passed";
    } catch (const WarmupFailure& failure) {
      EXPECT_EQ(failure.culprit(), culprit);
      EXPECT_THAT(failure.what(),
                  HasSubstr(fmt::format("rank {} on {} failed the check '{}'", culprit, host_name(), check)));
      EXPECT_THAT(failure.what(), HasSubstr(graph));
      expect_failure(check, {culprit, world_size() - 1}, text);
    }
    EXPECT_EQ(differing_parts(before, digest(toy.state(), test_device())), "");
    EXPECT_THAT([&] { toy.graphs.run("update"); }, FailsWith("the warmup has not passed"));
  }

  TrainingRank rank{context()};
  ToyTrainer toy{rank};
};

TEST_F(Toy, TrainsByReplayAloneAsItWouldEagerly) {
  const StateSnapshot start(toy.state(), test_device());
  const StateDigest before = digest(toy.state(), test_device());
  const auto train = [&] {
    for (int64_t number = 0; number < rank.steps(); ++number) toy.step(rank.step(number));
    rank.dp().finish();
    return digest(toy.state(), test_device());
  };
  const StateDigest eager = train();
  EXPECT_NE(eager.at("the random state"), before.at("the random state"));
  start.restore(toy.state());

  toy.graphs.warm_up(toy.training);
  EXPECT_EQ(differing_parts(before, digest(toy.state(), test_device())), "");
  EXPECT_EQ(toy.graphs.captured(), 2 * 2 + 1);
  toy.bodies_run = 0;
  EXPECT_EQ(differing_parts(eager, train()), "");
  EXPECT_EQ(toy.bodies_run, 0);
}

TEST_F(Toy, RefusesWhatWasNotPlanned) {
  EXPECT_THAT([&] { toy.graphs.define({.name = "update", .body = toy.update}); }, FailsWith("defined twice"));
  toy.graphs.define({.name = "refresh", .kind = GraphKind::fp8_refresh, .body = toy.update});
  toy.frozen = {{"the scale", 1}};
  toy.graphs.warm_up(toy.training);
  const auto running = [&](const char* name, const GraphKey& key) { return [=, this] { toy.graphs.run(name, key); }; };
  EXPECT_THAT(running("forward", {{"tokens", 5}}), FailsWith("graph 'forward' {tokens: 5} was not planned"));
  EXPECT_THAT(running("forward", {}), FailsWith("is keyed"));
  EXPECT_THAT(running("update", {{"tokens", 4}}), FailsWith("is not keyed"));
  EXPECT_THAT(running("refresh", {}), FailsWith("set capture.fp8_exact_scale_calls"));
  EXPECT_THAT(running("sideways", {}), FailsWith("graph 'sideways' is not defined"));
  EXPECT_THAT([&] { toy.graphs.define({.name = "late", .body = toy.update}); }, FailsWith("too late"));
  EXPECT_THAT([&] { toy.graphs.warm_up(toy.training); }, FailsWith("only once"));
  toy.frozen["the scale"] = 2;
  EXPECT_THAT(running("forward", {{"tokens", 4}}), FailsWith("the scale is 2, but was captured as 1"));
}

TEST_F(Toy, ABakedScalarFailsOnlyItsRankThoughItSpoilsAll) {
  if (is_last()) {
    toy.backward = [&, body = toy.backward](const GraphKey& key) {
      toy.hidden.mul_(toy.number + 1);
      body(key);
    };
  }
  expect_caught("graph replay", "graph 'backward' {tokens: 4}", "in step 1, replay differs from eager");
}

TEST_F(Toy, ABakedLearningRateFails) {
  if (is_last()) toy.update = [&](const GraphKey&) { toy.weight.sub_(toy.total.tanh(), toy.host_rate()); };
  expect_caught("graph replay", "graph 'update'", "in step 1, replay differs from eager in weight");
}

TEST_F(Toy, AFrozenValueThatChangesFailsBeforeAnyRankReplays) {
  toy.load = [&, load = toy.load](const Step& step) {
    load(step);
    toy.frozen["the scale"] = is_last() && step.number == 6 ? 2 : 1;
  };
  expect_caught("graph replay", "graph 'forward' {tokens: 6}", "the scale is 2, but was captured as 1");
}

TEST_F(Toy, AFreedInputFailsBeforeAnyRankReplays) {
  if (is_last()) {
    toy.load = [&](const Step& step) {
      toy.inputs.at(step.key) = at::full_like(toy.inputs.at(step.key), step.number + 1);
    };
  }
  expect_caught("graph replay", "graph 'forward' {tokens: 4}", "freed or rebound");
}

TEST_F(Toy, AReboundInputThatLivesOnFails) {
  std::vector<at::Tensor> kept;
  if (is_last()) {
    toy.load = [&](const Step& step) {
      at::Tensor& input = toy.inputs.at(step.key);
      kept.push_back(std::exchange(input, at::full_like(input, step.number + 1)));
    };
  }
  expect_caught("graph replay", "graph 'forward' {tokens: 4}", "replay differs from eager");
}

TEST_F(Toy, AHostBranchFails) {
  if (is_last()) {
    toy.forward = [&, body = toy.forward](const GraphKey& key) {
      body(key);
      if (toy.number == 6) toy.hidden.neg_();
    };
  }
  expect_caught("graph replay", "graph 'forward' {tokens: 6}", "in step 6, replay differs from eager in hidden");
}

TEST_F(Toy, AHostSyncFails) {
  if (is_last()) toy.update = [&](const GraphKey&) { toy.weight.sub_(toy.total.tanh(), toy.rate.item()); };
  expect_caught("graph capture", "graph 'update'", ".item()");
}

TEST_F(Toy, AResultThatIsNotWrittenInPlaceFails) {
  if (is_last()) toy.update = [&](const GraphKey&) { toy.weight = toy.weight - toy.total.tanh() * toy.rate; };
  EXPECT_THROW(toy.graphs.warm_up(toy.training), WarmupFailure);
  expect_failure("graph replay", {world_size() - 1}, "freed or rebound");
}

TEST_F(Toy, StateThatCaptureChangesFails) {
  if (is_last()) {
    toy.update = [&, body = toy.update](const GraphKey& key) {
      body(key);
      if (Graph::capturing() != nullptr) toy.hidden = toy.hidden * 2;
    };
  }
  expect_caught("graph capture", "graph 'update'", "capture changed hidden");
}

TEST_F(Toy, NotANumberIsNoProof) {
  if (is_last()) toy.update = [&](const GraphKey&) { toy.total.mul_(std::nan("")); };
  expect_caught("graph replay", "{tokens: 4}", "total is not finite");
}

TEST_F(Toy, AGraphThatNoStepRunsIsNotProven) {
  if (is_last()) toy.graphs.define({.name = "evaluate", .body = [&](const GraphKey&) { toy.hidden.add_(1); }});
  expect_caught("graph replay", "graph 'evaluate' {tokens: 4}", "is run by 0 of the warmup's steps");
}

TEST_F(Toy, AnExtraCollectiveFailsBeforeItIsMade) {
  if (world_size() == 1) GTEST_SKIP() << "needs peers";
  int made = 0;
  device.tampering.all_reduce = [&](Collectives&, DeviceSpan, Reduction) { ++made; };
  if (is_last()) {
    toy.backward = [&, body = toy.backward](const GraphKey& key) {
      body(key);
      toy.add_up(toy.hidden);
    };
  }
  expect_caught("graph collectives", "graph 'backward' {tokens: 4}", "an all-reduce (sum) of 2 Float", true);
  EXPECT_EQ(made, 0);
}

TEST_F(Toy, AnExtraCollectiveInALaterStepFails) {
  if (world_size() < 4) GTEST_SKIP() << "needs a majority";
  toy.update = [&, body = toy.update](const GraphKey& key) {
    if (is_last() && toy.number == 6) toy.add_up(toy.hidden);
    body(key);
  };
  expect_caught("graph collectives", "graph 'update'", "meets an all-gather");
}

TEST_F(Toy, AnExtraCollectiveAmongItsLikeIsTracedToItsGraph) {
  if (world_size() == 1) GTEST_SKIP() << "needs peers";
  toy.backward = [&](const GraphKey&) { toy.add_up(toy.hidden); };
  toy.training.step = [&](const Step& step) {
    for (const char* name : {"forward", "backward"}) toy.graphs.run(name, step.key);
  };
  if (is_last()) {
    toy.forward = [&, body = toy.forward](const GraphKey& key) {
      body(key);
      toy.add_up(toy.hidden);
    };
  }
  expect_caught("graph collectives", "graph 'forward' {tokens: 4}", "is made by 1 of its");
}

TEST_F(Toy, AnExtraCollectiveInTheCaptureAloneFails) {
  if (world_size() == 1) GTEST_SKIP() << "needs peers";
  toy.update = [&, body = toy.update](const GraphKey& key) {
    if (is_last() && Graph::capturing() != nullptr) toy.add_up(toy.hidden);
    body(key);
  };
  expect_caught("graph collectives", "graph 'update'", "in the capture, but was nothing in the eager run");
}

TEST_F(Toy, ReorderedCollectivesFail) {
  if (world_size() == 1) GTEST_SKIP() << "needs peers";
  if (is_last()) {
    toy.backward = [&](const GraphKey&) {
      toy.add_up(toy.hidden.sin(), Reduction::max);
      toy.add_up(toy.hidden.tanh());
    };
  }
  expect_caught("graph collectives", "graph 'backward' {tokens: 4}", "meets an all-reduce", true);
}

TEST_F(Toy, AGraphThatOneRankRunsAtAnotherKeyFails) {
  if (is_last()) toy.key_for_backward = [](const Step&) { return GraphKey{{"tokens", 4}}; };
  expect_caught("graph key", "graph 'backward' {tokens: 4}", "is run in step 5, whose key is {tokens: 6}");
}

class ToyWithItsOwnKeys : public Toy {
 protected:
  ToyWithItsOwnKeys() : Toy(toy_config(Communicator::world().rank() + 1 == world_size() ? 8 : 6)) {}
};

TEST_F(ToyWithItsOwnKeys, FailsBeforeAnyStep) {
  if (world_size() == 1) GTEST_SKIP() << "needs peers";
  expect_caught("graph key", "graph 'forward' {tokens: ", "the plan has step 5 with key {tokens: ", true);
  EXPECT_EQ(toy.bodies_run, 0);
}

TEST_F(Toy, ACaptureWithAGatherInFlightFails) {
  if (is_last()) toy.training.flush = nullptr;
  expect_caught("graph capture", "graph 'forward' {tokens: 4}",
                "with an all-gather of 2 Float in the dp group of rank 0 in flight");
}

TEST_F(Toy, AnExceptionLeavesTheStateAsItWas) {
  const StateDigest before = digest(toy.state(), test_device());
  toy.load = [load = toy.load](const Step& step) {
    if (step.number == 5) throw std::domain_error("a bug");
    load(step);
  };
  EXPECT_THROW(toy.graphs.warm_up(toy.training), std::domain_error);
  EXPECT_EQ(digest(toy.state(), test_device()), before);
}

TEST(TrainingRank, RefusesOnAllRanksAConfigThatOneCannotUse) {
  const bool last = Communicator::world().rank() + 1 == world_size();
  const std::string keys = "capture.segments=[{steps: 2, key: {tokens: 4}}]";
  EXPECT_THAT([] { TrainingRank(std::filesystem::path()); }, Refuses("list the run's keys in capture.segments"));
  if (world_size() == 1) return;
  const std::string where = fmt::format("on rank {}, ", world_size() - 1);
  EXPECT_THAT([&] { TrainingRank("", {keys, last ? "capture.base_steps=7" : "capture.base_steps=1"}); },
              Refuses(where + "--set: capture.base_steps has 7"));
  EXPECT_THAT([&] { TrainingRank("", {keys, last ? "parallel.tp=2" : "parallel.tp=1"}); },
              Refuses(where + "the parallel section is not that of rank 0"));
}

}  // namespace
}  // namespace preheat
