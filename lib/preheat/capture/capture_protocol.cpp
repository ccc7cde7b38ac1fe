#include "preheat/capture/capture_protocol.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "preheat/capture/blame.hpp"
#include "preheat/capture/traffic_review.hpp"

namespace preheat {
namespace {

// A value that was baked in may well be right for the first replay.
constexpr int kReplays = 2;

struct RoundResult {
  StateDigest state;
  Traffic traffic;
};

std::string first_line(std::string_view text) { return std::string(text.substr(0, text.find('\n'))); }

std::string describe_call(const Traffic& traffic, size_t call) {
  if (call >= traffic.size()) return "nothing";
  return fmt::format("{} in {}", traffic[call].front().operation, traffic[call].front().channel);
}

std::optional<Symptom> compare_calls(const Traffic& eager, const Traffic& captured) {
  const auto same_leg = [](const TrafficLeg& one, const TrafficLeg& other) {
    return one.channel == other.channel && one.operation == other.operation;
  };
  const auto same_call = [&](const auto& one, const auto& other) { return std::ranges::equal(one, other, same_leg); };
  const auto [in_eager, in_captured] = std::ranges::mismatch(eager, captured, same_call);
  if (in_eager == eager.end() && in_captured == captured.end()) return std::nullopt;
  const auto call = static_cast<size_t>(in_eager - eager.begin());
  return Symptom{fmt::format("call {} is {} in the capture, but was {} in the eager run", call + 1,
                             describe_call(captured, call), describe_call(eager, call))};
}

/// A rank that received other data before it sent any is downstream of the fault. A back end whose replays leave no
/// traffic in the log cannot show that, so there every rank that differs is at fault.
std::optional<Symptom> compare_outcomes(const RoundResult& eager, const RoundResult& replayed, int round) {
  const std::string parts = differing_parts(eager.state, replayed.state);
  const std::string differs = fmt::format("replay {} differs from eager in ", round);
  constexpr std::string_view kAdvice = "; look for a scalar, a branch or an address that the capture froze";
  for (size_t call = 0; call < std::min(eager.traffic.size(), replayed.traffic.size()); ++call) {
    const auto same = [&](auto field) {
      return std::ranges::equal(eager.traffic[call], replayed.traffic[call], {}, field, field);
    };
    const std::string where = fmt::format("call {}, {}", call + 1, describe_call(eager.traffic, call));
    if (!same(&TrafficLeg::sent)) return Symptom{fmt::format("{}what it gives to {}{}", differs, where, kAdvice)};
    if (!same(&TrafficLeg::received)) return Symptom{fmt::format("{}what it gets from {}", differs, where), 1};
  }
  return parts.empty() ? std::nullopt : std::optional(Symptom{fmt::format("{}{}{}", differs, parts, kAdvice)});
}

class Protocol {
 public:
  Protocol(const GraphSubject& subject, const Communicator& world, Journal& journal, const StateSnapshot& original)
      : subject_(subject), world_(world), journal_(journal), original_(original) {}

  std::unique_ptr<Graph> run() {
    if (!agree_on_key()) return nullptr;
    journal_.progress("running the " + subject_.name + " eagerly");
    const Traffic eager = run_round(0, subject_.body).traffic;
    journal_.progress("capturing the " + subject_.name);
    return capture() && compare_collectives(eager) && check_replays() ? std::move(graph_) : nullptr;
  }

 private:
  bool vote(const std::string& check, std::optional<Symptom> symptom) {
    if (symptom) symptom->detail = title_ + ": " + symptom->detail;
    return agree_sound(world_, journal_, check, symptom);
  }

  bool conclude(const std::string& check, std::optional<Symptom> symptom, const std::string& detail) {
    if (!vote(check, std::move(symptom))) return false;
    journal_.pass(check, title_ + ": " + detail);
    return true;
  }

  void settle() const {
    for (const TensorGroup& group : subject_.groups) group.finish();
  }

  StateDigest state() const { return digest(subject_.state(), subject_.device); }

  RoundResult observe(const std::function<void()>& work) const {
    TrafficLog log;
    work();
    settle();
    return {state(), std::move(log.calls)};
  }

  RoundResult run_round(int round, const std::function<void()>& work) const {
    subject_.prepare(round);
    return observe(work);
  }

  bool agree_on_key() {
    const std::vector<std::string> titles = world_.all_gather(title_);
    std::optional<Symptom> symptom;
    if (std::ranges::count(odd_ones_out(titles), world_.rank()) > 0) {
      const auto other = std::ranges::find_if(titles, [&](const std::string& title) { return title != title_; });
      symptom = Symptom{fmt::format("rank {} is about to capture {} instead", other - titles.begin(), *other)};
    }
    return conclude("graph key", symptom, "all ranks agree");
  }

  bool capture() {
    settle();
    const StateDigest before = state();
    std::optional<Symptom> symptom;
    try {
      TrafficLog log;
      graph_ = make_graph(subject_.device);
      graph_->capture(subject_.body);
      captured_ = std::move(log.calls);
    } catch (const std::exception& error) {  // a capture sends nothing, so the ranks are still in step
      symptom = Symptom{first_line(error.what())};
    }
    if (const std::string parts = differing_parts(before, state()); !symptom && !parts.empty()) {
      symptom = Symptom{"capture changed " + parts + "; write into the state in place, and not from the host"};
    }
    return conclude("graph capture", symptom, "captured, and no state changed");
  }

  bool compare_collectives(const Traffic& eager) {
    std::optional<Symptom> symptom = compare_calls(eager, captured_);
    const auto conflict = review_traffic(world_, captured_, conflicting_calls);
    if (conflict && !symptom) symptom = Symptom{*conflict, 1};
    return conclude("graph collectives", symptom, "all calls match between ranks");
  }

  /// NaNs are bit-equal to each other, so a comparison of them would prove nothing.
  std::optional<Symptom> not_finite() const {
    for (const auto& [name, tensor] : subject_.state()) {
      if (!all_finite(tensor)) return Symptom{name + " is not finite after an eager run"};
    }
    return std::nullopt;
  }

  bool check_replays() {
    const std::string check = "graph replay";
    journal_.progress("checking replays of the " + subject_.name);
    original_.restore(subject_.state());
    std::vector<RoundResult> eager;
    for (int round = 1; round <= kReplays; ++round) eager.push_back(run_round(round, subject_.body));
    if (!vote(check, not_finite())) return false;
    original_.restore(subject_.state());
    for (int round = 1; round <= kReplays; ++round) {
      subject_.prepare(round);
      const auto obstacle = graph_->obstacle();
      if (!vote(check, obstacle ? std::optional(Symptom{*obstacle}) : std::nullopt)) return false;
      if (!vote(check, compare_outcomes(eager[round - 1], observe([&] { graph_->replay(); }), round))) return false;
    }
    journal_.pass(check, fmt::format("{}: {} replays with changed inputs are bit-equal to eager", title_, kReplays));
    return true;
  }

  const GraphSubject& subject_;
  const Communicator& world_;
  Journal& journal_;
  const StateSnapshot& original_;
  std::string title_ = subject_.name + " " + key_text(subject_.key);
  std::unique_ptr<Graph> graph_;
  Traffic captured_;
};

}  // namespace

std::unique_ptr<Graph> capture_checked(const GraphSubject& subject, const Communicator& world, Journal& journal) {
  const StateSnapshot original(subject.state(), subject.device);
  std::unique_ptr<Graph> graph;
  try {
    graph = Protocol(subject, world, journal, original).run();
  } catch (...) {
    original.restore(subject.state());
    throw;
  }
  original.restore(subject.state());
  return graph;
}

}  // namespace preheat
