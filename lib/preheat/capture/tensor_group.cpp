#include "preheat/capture/tensor_group.hpp"

#include <fmt/format.h>

#include "preheat/capture/state_snapshot.hpp"

namespace preheat {
namespace {

using Role = TrafficLeg::Role;

Element element_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return Element::float32;
    case at::kBFloat16:
      return Element::bfloat16;
    case at::kDouble:
      return Element::float64;
    case at::kLong:
      return Element::int64;
    case at::kByte:
      return Element::byte;
    default:
      throw std::invalid_argument("collectives cannot carry a " + tensor.toString());
  }
}

DeviceSpan span_of(const at::Tensor& tensor) {
  if (!tensor.is_contiguous()) throw std::invalid_argument("collectives need contiguous tensors");
  return {tensor.data_ptr(), static_cast<size_t>(tensor.numel()), element_of(tensor)};
}

std::vector<Transfer> transfers(at::TensorList tensors, const std::vector<int>& peers) {
  std::vector<Transfer> list;
  for (size_t i = 0; i < tensors.size(); ++i) list.push_back({span_of(tensors[i]), peers[i]});
  return list;
}

/// The first legs of a call go with the tensors that it reads, and the last with those that it writes.
void run_logged(TrafficLog& log, TrafficCall call, Collectives& collectives, const OutsideWork& work) {
  for (size_t i = 0; i < work.reads.size(); ++i) call[i].sent = digest(work.reads[i]);
  work.start(work.reads, work.writes);
  collectives.finish();
  const size_t first = call.size() - work.writes.size();
  for (size_t i = 0; i < work.writes.size(); ++i) call[first + i].received = digest(work.writes[i]);
  log.calls.push_back(std::move(call));
}

}  // namespace

TensorGroup::TensorGroup(std::string name, std::shared_ptr<Collectives> collectives)
    : name_(std::move(name)), collectives_(std::move(collectives)) {}

TrafficLeg TensorGroup::leg(const std::string& operation, const at::Tensor& tensor, Role role) const {
  // span_of refuses a bad tensor now, rather than in a replay.
  return {
      .channel = name_,
      .parties = size(),
      .operation = fmt::format("{} of {} {}", operation, span_of(tensor).count, c10::toString(tensor.scalar_type())),
      .role = role};
}

void TensorGroup::start(TrafficCall call, OutsideWork work) const {
  Graph* graph = Graph::capturing();
  if (TrafficLog* log = TrafficLog::current(); log != nullptr && graph != nullptr) log->calls.push_back(call);
  work.start = [call = std::move(call), collectives = collectives_, start = std::move(work.start)](
                   at::TensorList reads, at::TensorList writes) {
    TrafficLog* log = TrafficLog::current();
    if (log == nullptr || Graph::capturing() != nullptr) return start(reads, writes);
    run_logged(*log, call, *collectives, {reads.vec(), writes.vec(), start});
  };
  if (graph != nullptr) {
    graph->enqueue(std::move(work));
  } else {
    work.start(work.reads, work.writes);
  }
}

void TensorGroup::all_reduce(const at::Tensor& values, Reduction reduction) const {
  if (size() == 1) return;
  constexpr std::array kNames = {"an all-reduce (sum)", "an all-reduce (min)", "an all-reduce (max)"};
  start({leg(kNames.at(static_cast<size_t>(reduction)), values, Role::same_result)},
        {{values}, {values}, [link = collectives_, reduction](at::TensorList, at::TensorList writes) {
           link->all_reduce(span_of(writes[0]), reduction);
         }});
}

void TensorGroup::all_gather(const at::Tensor& part, const at::Tensor& whole) const {
  start({leg("an all-gather", part, Role::same_result)},
        {{part}, {whole}, [link = collectives_](at::TensorList reads, at::TensorList writes) {
           link->all_gather(span_of(reads[0]), span_of(writes[0]));
         }});
}

void TensorGroup::reduce_scatter(const at::Tensor& whole, const at::Tensor& part) const {
  start({leg("a reduce-scatter", whole, Role::own_result)},
        {{whole}, {part}, [link = collectives_](at::TensorList reads, at::TensorList writes) {
           link->reduce_scatter(span_of(reads[0]), span_of(writes[0]));
         }});
}

void TensorGroup::exchange(const std::vector<TensorTransfer>& sends,
                           const std::vector<TensorTransfer>& receives) const {
  if (sends.empty() && receives.empty()) return;
  TrafficCall call;
  const auto add = [&](const std::vector<TensorTransfer>& list, Role role, std::vector<at::Tensor>& tensors) {
    std::vector<int> peers;
    for (const auto& [tensor, peer] : list) {
      TrafficLeg& added = call.emplace_back(leg("a transfer", tensor, role));
      const auto [from, to] = role == Role::sender ? std::pair(rank(), peer) : std::pair(peer, rank());
      added.channel += fmt::format(" (member {} to {})", from, to);
      added.parties = 2;
      tensors.push_back(tensor);
      peers.push_back(peer);
    }
    return peers;
  };
  OutsideWork work;
  const std::vector<int> to = add(sends, Role::sender, work.reads);
  const std::vector<int> from = add(receives, Role::receiver, work.writes);
  work.start = [link = collectives_, to, from](at::TensorList reads, at::TensorList writes) {
    link->exchange(transfers(reads, to), transfers(writes, from));
  };
  start(std::move(call), std::move(work));
}

void TensorGroup::finish() const {
  if (Graph::capturing() != nullptr) throw CaptureError("a graph cannot hold the host's wait for " + name_);
  collectives_->finish();
}

}  // namespace preheat
