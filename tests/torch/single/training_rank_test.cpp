#include <gmock/gmock.h>

#include "preheat/trainer.hpp"

namespace preheat {
namespace {

TEST(TrainingRank, CannotFollowOneThatEndedMpi) {
  const std::vector<std::string> overrides = {"device=cpu", "capture.segments=[{steps: 2, key: {tokens: 4}}]"};
  const auto steps = [&] { return TrainingRank("", overrides).steps(); };
  EXPECT_EQ(steps(), 2);
  EXPECT_THAT(steps, testing::ThrowsMessage<UsageError>(testing::HasSubstr("start MPI yourself")));
}

}  // namespace
}  // namespace preheat
