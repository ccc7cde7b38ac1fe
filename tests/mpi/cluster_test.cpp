#include "preheat/cluster/cluster.hpp"

#include <gmock/gmock.h>

namespace preheat {
namespace {

TEST(Communicator, MovesBytesOfAnyLength) {
  const Communicator world = Communicator::world();
  const auto message = [](int rank) { return std::string(rank * 1000, static_cast<char>(rank)); };
  std::vector<std::string> expected;
  for (int rank = 0; rank < world.size(); ++rank) expected.push_back(message(rank));
  const int last = world.size() - 1;

  EXPECT_EQ(world.all_gather(message(world.rank())), expected);
  EXPECT_EQ(world.gather(message(world.rank()), last), world.rank() == last ? expected : std::vector<std::string>());
  const std::string large = std::string(9 << 20, 'x') + "end";
  EXPECT_TRUE(world.broadcast(world.rank() == last ? large : "other", last) == large);
}

TEST(Communicator, OneNoLosesTheVote) {
  const Communicator world = Communicator::world();
  EXPECT_TRUE(world.all(true));
  EXPECT_FALSE(world.all(world.rank() != world.size() - 1));
}

TEST(Waits, EndAtTheDeadline) {
  const Communicator world = Communicator::world().duplicate();
  int never_sent = 0;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&never_sent, 1, MPI_INT, 0, 0, world.native(), &request);
  world.waits().set_deadline(Deadline::after(Seconds(0.05)));
  EXPECT_THAT([&] { world.waits().wait(request, "the reply"); },
              testing::ThrowsMessage<WaitTimeout>(testing::HasSubstr("the reply did not finish")));
  MPI_Cancel(&request);
  MPI_Request_free(&request);
}

TEST(Cluster, GroupsRanksByHost) {
  const Communicator world = Communicator::world();
  const Cluster cluster(world, RankGrid({}, world.size()), world.rank() % 2 == 0 ? "b" : "a");
  EXPECT_EQ(cluster.node_count(), std::min(world.size(), 2));
  EXPECT_EQ(cluster.node_index(world.rank()), world.rank() % 2);
  EXPECT_EQ(cluster.node().rank(), world.rank() / 2);
  if (cluster.leads_node()) {
    EXPECT_EQ(cluster.leaders().size(), cluster.node_count());
  }
}

TEST(Cluster, GroupsFollowTheGrid) {
  const Communicator world = Communicator::world();
  const Cluster cluster(world, RankGrid({.tp = world.size() % 2 == 0 ? 2 : 1}, world.size()));
  for (const Axis axis : kAxes) {
    std::vector<int> members;
    for (const auto& rank : cluster.group(axis).all_gather(std::to_string(world.rank())))
      members.push_back(std::stoi(rank));
    EXPECT_EQ(members, cluster.grid().group(world.rank(), axis));
  }
}

}  // namespace
}  // namespace preheat
