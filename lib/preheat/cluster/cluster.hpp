#pragma once

#include <string>
#include <vector>

#include "preheat/cluster/communicator.hpp"
#include "preheat/plan/rank_grid.hpp"

namespace preheat {

/// Starts MPI for use from several threads. Throws UsageError if this MPI library cannot do that.
void start_mpi();

/// Such as "Open MPI v5.0.11". MPI need not have been started.
std::string mpi_version();

/// This host's name, as the system has it.
std::string full_host_name();

/// This host's name, as far as the first dot: the form that Slurm uses.
std::string host_name();

/// Where this rank stands among all ranks and nodes. A node is the ranks that have the same host name.
class Cluster {
 public:
  /// Collective over `world`, whose size must be the grid's.
  Cluster(Communicator world, RankGrid grid, const std::string& host = host_name());

  int rank() const { return world_.rank(); }
  const RankGrid& grid() const { return grid_; }
  const Communicator& world() const { return world_; }
  /// The ranks of this node. Rank 0 of it is the node's leader, which does the work that a node does once.
  const Communicator& node() const { return node_; }
  bool leads_node() const { return node_.rank() == 0; }
  /// On a leader, the leaders of all nodes, in the order of their node indices. Not to be used on other ranks.
  const Communicator& leaders() const { return leaders_; }
  /// This rank's group on an axis, ordered by coordinate. Collective over the world, and a new one at each call.
  Communicator group(Axis axis) const;

  /// The host of each rank.
  const std::vector<std::string>& hosts() const { return hosts_; }
  const std::string& host() const { return hosts_.at(rank()); }
  /// Nodes are numbered in the order of their lowest ranks.
  int node_index(int rank) const { return node_indices_.at(rank); }
  int node_count() const;

 private:
  Communicator world_;
  RankGrid grid_;
  std::vector<std::string> hosts_;
  std::vector<int> node_indices_;
  Communicator node_;
  Communicator leaders_;
};

}  // namespace preheat
