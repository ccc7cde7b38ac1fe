#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "preheat/capture/graph.hpp"
#include "preheat/capture/state_snapshot.hpp"

namespace preheat {
namespace {

auto Rejects(const std::string& text) { return testing::ThrowsMessage<CaptureError>(testing::HasSubstr(text)); }

at::Tensor filled(double value) { return at::full({3}, value); }

class CpuGraph : public testing::Test {
 protected:
  std::unique_ptr<Graph> graph = make_graph(at::kCPU);
  at::Tensor input = filled(1);
  at::Tensor output;
};

TEST_F(CpuGraph, CaptureExecutesNothing) {
  const uint64_t random = RandomState(at::kCPU).digest();
  bool started = false;
  graph->capture([&] {
    input.slice(0, 1).add_(1);
    output = input.mul_(2) + at::rand({3});
    graph->enqueue({{}, {}, [&](at::TensorList, at::TensorList) { started = true; }});
  });
  EXPECT_TRUE(input.equal(filled(1)));
  EXPECT_TRUE(output.isnan().all().item<bool>());
  EXPECT_EQ(RandomState(at::kCPU).digest(), random);
  EXPECT_FALSE(started);
  graph->replay();
  EXPECT_TRUE(input.equal(at::tensor({2.F, 4.F, 4.F})));
  EXPECT_TRUE(started);
}

TEST_F(CpuGraph, ReplayReadsTensorsAfreshAndRunsNoHostCode) {
  int runs = 0;
  double scalar = 2;
  const at::Tensor held = at::ones({});
  graph->capture([&] {
    ++runs;
    output = input * scalar + held + at::tensor({10.F, 10.F, 10.F});
  });
  const void* address = output.data_ptr();
  for (const double value : {3, 4}) {
    input.fill_(value);
    held.fill_(value);
    scalar = 100;
    graph->replay();
    EXPECT_TRUE(output.equal(filled(3 * value + 10)));
  }
  EXPECT_EQ(runs, 1);
  EXPECT_EQ(output.data_ptr(), address);
}

TEST_F(CpuGraph, LayoutsAreFrozen) {
  input = at::arange(4.0).view({2, 2});
  graph->capture([&] { output = input.clone(); });
  input.t_();
  graph->replay();
  EXPECT_TRUE(output.equal(at::arange(4.0).view({2, 2})));
}

TEST_F(CpuGraph, AHostSyncIsAnErrorAndIsUndone) {
  const std::function<void()> syncs[] = {[&] { input.sum().item(); }, [&] { input.nonzero(); },
                                         [&] { input.index({input > 0}); }, [&] { input.equal(input); }};
  for (const auto& sync : syncs) {
    graph = make_graph(at::kCPU);
    const auto body = [&] {
      input.add_(1);
      sync();
    };
    EXPECT_THAT([&] { graph->capture(body); }, Rejects("reads values on the host"));
    EXPECT_TRUE(input.equal(filled(1)));
    EXPECT_THAT([&] { graph->replay(); }, Rejects("has not been captured"));
  }
}

TEST_F(CpuGraph, AFreedOrMovedInputIsAnError) {
  graph->capture([&] { output = input + 1; });
  input.resize_({1000});
  EXPECT_THAT([&] { graph->replay(); }, Rejects("the [3] input of aten::add has moved"));
  input = filled(2);
  EXPECT_THAT([&] { graph->replay(); }, Rejects("the [3] input of aten::add has been freed"));
}

TEST_F(CpuGraph, CapturesOnceAndAlone) {
  graph->capture([&] { EXPECT_THAT([] { make_graph(at::kCPU)->capture([] {}); }, Rejects("another graph")); });
  EXPECT_THAT([&] { graph->capture([] {}); }, Rejects("only once"));
}

TEST_F(CpuGraph, ATemporaryHasMemoryOnlyWhileItIsNeeded) {
  c10::Storage early;
  std::vector<bool> has_memory;
  graph->capture([&] {
    graph->enqueue({{input * 2}, {}, [&](at::TensorList reads, at::TensorList) {
                      early = reads[0].storage();
                      has_memory.push_back(early.data() != nullptr);
                    }});
    graph->enqueue({{}, {}, [&](at::TensorList, at::TensorList) { has_memory.push_back(early.data() != nullptr); }});
  });
  graph->replay();
  EXPECT_THAT(has_memory, testing::ElementsAre(true, false));
}

TEST_F(CpuGraph, ReplaysOfABackwardPassAreBitEqualToEager) {
  const at::Tensor batch = at::randn({8, 4});
  const at::Tensor weight = at::randn({4, 4}).requires_grad_();
  weight.mutable_grad() = at::zeros({4, 4});
  const NamedTensors state = {{"weight", weight}, {"mean", at::zeros({4})}, {"variance", at::ones({4})}};
  const auto step = [&] {
    weight.grad().zero_();
    at::Tensor grown = at::empty({0});
    at::mul_out(grown, batch.index({at::arange(8).flip(0)}), batch);
    const at::Tensor normed = at::batch_norm(at::dropout(grown.mm(weight), 0.5, true), {}, {}, state.at("mean"),
                                             state.at("variance"), true, 0.1, 1e-5, false);
    normed.to(at::kBFloat16).t().relu_().sum().backward();
    weight.detach().sub_(weight.grad(), 0.1);
  };
  const StateSnapshot start(state, at::kCPU);
  const StateDigest before = digest(state, at::kCPU);
  graph->capture(step);
  EXPECT_EQ(digest(state, at::kCPU), before);
  for (int i = 0; i < 5; ++i) graph->replay();
  const StateDigest replayed = digest(state, at::kCPU);
  EXPECT_EQ(differing_parts(before, replayed), "mean, the random state, variance and 1 more");
  start.restore(state);
  for (int i = 0; i < 5; ++i) step();
  EXPECT_EQ(digest(state, at::kCPU), replayed);
}

}  // namespace
}  // namespace preheat
