// The orders of events that real faults produce too rarely, or only under other schedulers, to be tested end to end.
#include "preheat/report/judge.hpp"

#include <gmock/gmock.h>

#include "support/scratch_folder.hpp"

namespace preheat {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

/// Two ranks on each of n1, n2 and n3, all in the compile phase and last seen at time 100.
class Judge : public testing::Test {
 protected:
  Judge() {
    for (int rank = 0; rank < 6; ++rank) {
      records_.push_back({.run = "run",
                          .rank = rank,
                          .world = 6,
                          .host = "n" + std::to_string(1 + rank / 2),
                          .last_seen = 100,
                          .heartbeat_limit = 60,
                          .joined = true,
                          .phases = {{Phase::setup, true}, {Phase::health, true}, {Phase::compile, false}}});
    }
  }

  void end(std::initializer_list<int> ranks, Ending ending, double time) {
    for (const int rank : ranks) {
      records_[rank].ending = ending;
      records_[rank].ended = records_[rank].last_seen = time;
    }
  }

  void fail(int rank, Phase phase) { records_[rank].checks.push_back({.phase = phase, .status = Status::fail}); }

  std::vector<int> culprits() const {
    std::vector<int> ranks;
    for (const Culprit& culprit : judge(records_).culprits) ranks.push_back(culprit.rank);
    return ranks;
  }

  std::vector<RankRecord> records_;
};

TEST_F(Judge, TheFirstDeathIsTheCauseOfTheLaterOnes) {
  end({3}, Ending::died, 101);
  end({0, 1, 2, 4}, Ending::died, 102);
  EXPECT_THAT(culprits(), ElementsAre(3));
  EXPECT_THAT(bad_hosts(judge(records_)), ElementsAre("n2"));
}

TEST_F(Judge, ANodeThatVanishedIsBlamedAndNotThoseThatTheLauncherKilledForIt) {
  end({0, 1, 4, 5}, Ending::died, 101);
  EXPECT_THAT(culprits(), ElementsAre(2, 3));
}

TEST_F(Judge, ARankThatOutlivedTheFirstEndingDidNotCauseIt) {
  end({0, 1}, Ending::stopped, 101);
  records_[4].last_seen = records_[5].last_seen = 102;
  EXPECT_THAT(culprits(), ElementsAre(2, 3));
}

TEST_F(Judge, ARankThatWasKilledAfterASignalIsNotBlamed) {
  end({0, 1, 2, 3, 4}, Ending::signalled, 101);
  end({5}, Ending::died, 101.25);
  EXPECT_THAT(culprits(), IsEmpty());
  EXPECT_FALSE(cluster_is_healthy(judge(records_)));
}

TEST_F(Judge, ChildrenThatWereSignalledWithTheirRanksAreNotBlamedButAFailedNodeCheckIs) {
  end({0, 1, 2, 3, 4, 5}, Ending::signalled, 101);
  fail(0, Phase::compile);
  fail(2, Phase::gemm);
  fail(4, Phase::health);
  EXPECT_THAT(culprits(), ElementsAre(4));
}

TEST_F(Judge, AKillThatLeavesNoWordBlamesNoOne) {
  EXPECT_THAT(culprits(), IsEmpty());
  EXPECT_EQ(judge(records_).exit_code, kExitLost);
  EXPECT_THAT(judge(records_).notes, Contains(HasSubstr("did not sign off")));
  EXPECT_FALSE(cluster_is_healthy(judge(records_)));
}

TEST_F(Judge, ARankThatWasGivenUpOnCannotWakeAndPass) {
  for (RankRecord& record : records_) record.phases.back().finished = true;
  end({0, 1, 2, 3, 4, 5}, Ending::finished, 101);
  EXPECT_EQ(judge(records_).verdict, Verdict::pass);
  records_[1].silent[0] = records_[2].silent[0] = 0;
  EXPECT_THAT(culprits(), ElementsAre(0));
}

TEST_F(Judge, AFailureOfTheJobLeavesTheClusterHealthyAndOneOfANodeDoesNot) {
  end({0, 1, 2, 3, 4, 5}, Ending::finished, 101);
  fail(1, Phase::compile);
  EXPECT_THAT(culprits(), ElementsAre(1));
  EXPECT_TRUE(cluster_is_healthy(parse_report(render_json(judge(records_)))));
  fail(4, Phase::restore);
  EXPECT_FALSE(cluster_is_healthy(judge(records_)));
  EXPECT_THAT(bad_hosts(parse_report(render_json(judge(records_)))), ElementsAre("n3"));
}

TEST_F(Judge, AKernelThatFailedOnTheGpuAllowsNoColdStartButCondemnsNoHost) {
  end({0, 1, 2, 3, 4, 5}, Ending::finished, 101);
  fail(2, Phase::gemm);
  EXPECT_TRUE(cluster_is_healthy(judge(records_)));
  records_[2].checks.back().name = kLaunchCheck;
  EXPECT_FALSE(cluster_is_healthy(judge(records_)));
  EXPECT_THAT(bad_hosts(judge(records_)), IsEmpty());
}

TEST_F(Judge, RanksThatAreAllStuckInMpiInitAreNotBlamedButOneThatWentQuietIs) {
  for (RankRecord& record : records_) record.joined = false;
  end({0, 1, 2, 3}, Ending::stopped, 130);
  EXPECT_THAT(culprits(), IsEmpty());
  records_[5].last_seen = 10;
  EXPECT_THAT(culprits(), ElementsAre(5));
}

TEST_F(Judge, APlacementFileNamesTheHostOfASilentRankOnlyIfItFitsTheRun) {
  const ScratchFolder folder;
  for (RankRecord& record : records_) record.joined = false;
  records_[5] = {.rank = 5};
  end({0, 1, 2, 3, 4}, Ending::stopped, 130);

  folder.write("placement", "n7\nn7\nn8\nn8\nn9\nn9\n");
  add_planned_hosts({folder.path()}, records_);
  EXPECT_EQ(judge(records_).culprits.at(0).host, "");

  folder.write("placement", "n1\nn1\nn2\nn2\nn3\nn3\n");
  add_planned_hosts({folder.path()}, records_);
  EXPECT_EQ(judge(records_).culprits.at(0).host, "n3");
}

}  // namespace
}  // namespace preheat
