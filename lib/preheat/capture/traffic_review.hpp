#pragma once

// Reads the traffic of all ranks side by side, to tell which of them is at fault.

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "preheat/capture/traffic_log.hpp"
#include "preheat/cluster/communicator.hpp"

namespace preheat {

/// What is wrong with each rank at fault.
using RankProblems = std::map<int, std::string>;

/// The ranks of each group, by its name.
using GroupMembers = std::map<std::string, std::vector<int>>;

/// Plays the ranks' calls against each other. Finds a meeting whose parties disagree on the operation (the minority is
/// at fault, or all in a tie), and ranks that would wait for ever. Empty if every call would complete. A rank can be
/// blamed for leaving out a call only in a group that `groups` lists.
RankProblems conflicting_calls(const std::vector<Traffic>& by_rank, const GroupMembers& groups = {});

/// Finds ranks that did not get what the others gave: a transfer that arrived changed, or a result that is not the
/// same on all parties. It compares bits: copies of a model stay equal only if their collectives agree exactly.
RankProblems damaged_results(const std::vector<Traffic>& by_rank);

/// Collective. Rank 0 reviews everyone's traffic, and each rank learns its own problem, if it has one.
std::optional<std::string> review_traffic(const Communicator& world, const Traffic& traffic,
                                          const std::function<RankProblems(const std::vector<Traffic>&)>& review);

}  // namespace preheat
