#include "preheat/capture/traffic_review.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "preheat/capture/blame.hpp"

namespace preheat {
namespace {

struct Party {
  int rank;
  size_t call;
  const TrafficLeg* leg;
};

using Meeting = std::vector<Party>;

/// Every rank's legs, matched up by their channel and their turn on it.
struct Meetings {
  explicit Meetings(const std::vector<Traffic>& by_rank) : of_call(by_rank.size()) {
    for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
      // Receives count their own turns, since a rank that sends to itself is at both ends of that channel.
      std::map<std::pair<std::string_view, bool>, size_t> turns;
      for (size_t call = 0; call < by_rank[rank].size(); ++call) {
        std::vector<const Meeting*>& joined = of_call[rank].emplace_back();
        for (const TrafficLeg& leg : by_rank[rank][call]) {
          const size_t turn = turns[{leg.channel, leg.role == TrafficLeg::Role::receiver}]++;
          Meeting& meeting = all[{leg.channel, turn}];
          meeting.push_back({rank, call, &leg});
          joined.push_back(&meeting);
        }
      }
    }
  }

  std::map<std::pair<std::string_view, size_t>, Meeting> all;
  std::vector<std::vector<std::vector<const Meeting*>>> of_call;  ///< By rank, call and leg.
};

std::string encode_traffic(const Traffic& traffic) {
  nlohmann::json calls = nlohmann::json::array();
  for (const TrafficCall& call : traffic) {
    nlohmann::json& legs = calls.emplace_back(nlohmann::json::array());
    for (const TrafficLeg& leg : call) {
      legs.push_back({leg.channel, leg.parties, leg.operation, leg.role, leg.sent, leg.received, leg.graph});
    }
  }
  return calls.dump();
}

Traffic decode_traffic(const std::string& bytes) {
  Traffic traffic;
  for (const nlohmann::json& legs : nlohmann::json::parse(bytes)) {
    TrafficCall& call = traffic.emplace_back();
    for (const nlohmann::json& leg : legs) call.push_back({leg[0], leg[1], leg[2], leg[3], leg[4], leg[5], leg[6]});
  }
  return traffic;
}

std::string describe(const Party& party) {
  const TrafficLeg& leg = *party.leg;
  return fmt::format("{}call {}, {} in {},", leg.graph.empty() ? "" : leg.graph + ": ", party.call + 1, leg.operation,
                     leg.channel);
}

/// The rank has a call too many on the channel, but if its calls are alike, the last need not be the extra one. That is
/// likelier to be the first that meets a call of another graph.
Party likeliest_extra(const Meetings& meetings, const Party& last) {
  if (last.leg->role == TrafficLeg::Role::sender || last.leg->role == TrafficLeg::Role::receiver) return last;
  for (size_t turn = 0;; ++turn) {
    const Meeting& meeting = meetings.all.at({last.leg->channel, turn});
    const Party& own = *std::ranges::find(meeting, last.rank, &Party::rank);
    const auto elsewhere = [&](const Party& party) { return party.leg->graph != own.leg->graph; };
    if (own.leg == last.leg || std::ranges::any_of(meeting, elsewhere)) return own;
  }
}

/// Not all the ranks of the channel come to this meeting. The fewer side is at fault, as far as it is known.
void blame_absence(const Meetings& meetings, const Meeting& meeting, const Party& own, const GroupMembers& groups,
                   RankProblems& problems) {
  const auto group = groups.find(own.leg->channel);
  const auto count = fmt::format("is made by {} of its {} ranks", meeting.size(), own.leg->parties);
  if (2 * std::ssize(meeting) <= own.leg->parties || group == groups.end()) {
    const Party extra = likeliest_extra(meetings, own);
    problems[own.rank] = describe(extra) + (extra.leg == own.leg ? " " : " begins to run ahead, until a call ") + count;
    return;
  }
  for (const int member : group->second) {
    if (std::ranges::count(meeting, member, &Party::rank) > 0) continue;
    problems.try_emplace(member, fmt::format("{} {}, but not by this one", describe(own), count));
  }
}

RankProblems disagreement(const Meeting& meeting) {
  std::vector<std::string> operations;
  for (const Party& party : meeting) operations.push_back(party.leg->operation);
  RankProblems problems;
  for (const size_t odd : odd_ones_out(operations)) {
    const auto other =
        std::ranges::find_if(meeting, [&](const Party& p) { return p.leg->operation != operations[odd]; });
    const std::string& graph = other->leg->graph;
    problems[meeting[odd].rank] =
        fmt::format("{} meets {}{} on rank {}", describe(meeting[odd]), other->leg->operation,
                    graph.empty() || graph == meeting[odd].leg->graph ? "" : " of " + graph, other->rank);
  }
  return problems;
}

RankProblems damage(const Meeting& meeting) {
  RankProblems problems;
  if (meeting.front().leg->role == TrafficLeg::Role::same_result) {
    std::vector<std::string> results;
    for (const Party& party : meeting) results.push_back(std::to_string(party.leg->received));
    const std::vector<size_t> odd = odd_ones_out(results);
    const auto untouched = [&](size_t i) { return meeting[i].leg->received == meeting[i].leg->sent; };
    const bool dropped = std::ranges::any_of(odd, untouched);  // this breaks a tie
    for (const size_t i : odd) {
      if (dropped && !untouched(i)) continue;
      problems[meeting[i].rank] =
          describe(meeting[i]) + (dropped ? " left this rank's values unreduced" : " gave this rank another result");
    }
  }
  for (const Party& receiver : meeting) {
    for (const Party& sender : meeting) {
      if (receiver.leg->role != TrafficLeg::Role::receiver) break;
      if (sender.leg->role == TrafficLeg::Role::sender && sender.leg->sent != receiver.leg->received) {
        problems[receiver.rank] = fmt::format("{} did not deliver what rank {} sent", describe(receiver), sender.rank);
      }
    }
  }
  return problems;
}

}  // namespace

RankProblems conflicting_calls(const std::vector<Traffic>& by_rank, const GroupMembers& groups) {
  const Meetings meetings(by_rank);
  std::vector<size_t> next(by_rank.size());
  const auto arrived = [&](const Meeting* meeting) {
    return std::ssize(*meeting) == meeting->front().leg->parties &&
           std::ranges::all_of(*meeting, [&](const Party& party) { return next[party.rank] >= party.call; });
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (size_t rank = 0; rank < next.size(); ++rank) {
      const auto& calls = meetings.of_call[rank];
      for (; next[rank] < calls.size() && std::ranges::all_of(calls[next[rank]], arrived); ++next[rank]) {
        for (const Meeting* meeting : calls[next[rank]]) {
          if (meeting->front().rank != static_cast<int>(rank)) continue;  // one party looks for all
          if (RankProblems problems = disagreement(*meeting); !problems.empty()) return problems;
        }
        moved = true;
      }
    }
  }
  RankProblems unanswered;
  RankProblems deadlocked;
  for (int rank = 0; rank < std::ssize(next); ++rank) {
    if (next[rank] == by_rank[rank].size()) continue;
    for (const Meeting* meeting : meetings.of_call[rank][next[rank]]) {
      const Party& own = *std::ranges::find(*meeting, rank, &Party::rank);
      if (std::ssize(*meeting) != own.leg->parties) {
        blame_absence(meetings, *meeting, own, groups, unanswered);
      } else if (!arrived(meeting)) {
        deadlocked[rank] = describe(own) + " would wait for ranks that order their calls differently";
      }
    }
  }
  return unanswered.empty() ? deadlocked : unanswered;
}

RankProblems damaged_results(const std::vector<Traffic>& by_rank) {
  const Meetings meetings(by_rank);
  RankProblems found;
  // A meeting that singles out some of its parties is better evidence than one that implicates them all.
  RankProblems tied;
  for (const auto& [turn, meeting] : meetings.all) {
    RankProblems problems = damage(meeting);
    (problems.size() < meeting.size() ? found : tied).merge(problems);
  }
  return found.empty() ? tied : found;
}

std::optional<std::string> review_traffic(const Communicator& world, const Traffic& traffic,
                                          const std::function<RankProblems(const std::vector<Traffic>&)>& review) {
  std::vector<Traffic> by_rank;
  for (const std::string& bytes : world.gather(encode_traffic(traffic), 0)) by_rank.push_back(decode_traffic(bytes));
  const std::string verdict = world.broadcast(world.rank() == 0 ? nlohmann::json(review(by_rank)).dump() : "", 0);
  const auto problems = nlohmann::json::parse(verdict).get<RankProblems>();
  const auto own = problems.find(world.rank());
  return own == problems.end() ? std::nullopt : std::optional(own->second);
}

}  // namespace preheat
