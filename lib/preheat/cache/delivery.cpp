#include "preheat/cache/delivery.hpp"

#include <algorithm>

#include "preheat/cache/relay.hpp"

namespace preheat {
namespace {

class GuardedSink : public EntrySink {
 public:
  GuardedSink(EntrySink& sink, FirstError& error) : sink_(sink), error_(error) {}

  void begin(const Entry& entry) override {
    error_.attempt([&] { sink_.begin(entry); });
  }
  void write(std::string_view bytes) override {
    error_.attempt([&] { sink_.write(bytes); });
  }
  void end(bool whole) override {
    error_.attempt([&] { sink_.end(whole); });
  }

 private:
  EntrySink& sink_;
  FirstError& error_;
};

/// Fills several sinks, and knows whether it is in the middle of an entry.
class Fork : public EntrySink {
 public:
  std::vector<EntrySink*> sinks;
  bool open = false;

  void begin(const Entry& entry) override {
    open = true;
    for (EntrySink* sink : sinks) sink->begin(entry);
  }
  void write(std::string_view bytes) override {
    for (EntrySink* sink : sinks) sink->write(bytes);
  }
  void end(bool whole) override {
    open = false;
    for (EntrySink* sink : sinks) sink->end(whole);
  }
};

/// Which ranks want each offer.
class Demand {
 public:
  Demand(const Communicator& group, const std::vector<bool>& wanted) {
    std::string bits((wanted.size() + 7) / 8, '\0');
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i]) bits[i / 8] = static_cast<char>(bits[i / 8] | (1 << (i % 8)));
    }
    bits_ = group.all_gather(bits);
  }

  std::vector<int> ranks_for(size_t offer) const {
    std::vector<int> ranks;
    for (size_t rank = 0; rank < bits_.size(); ++rank) {
      if (((bits_[rank][offer / 8] >> (offer % 8)) & 1) != 0) ranks.push_back(static_cast<int>(rank));
    }
    return ranks;
  }

 private:
  std::vector<std::string> bits_;
};

/// Offers that follow each other and go the same way.
struct Shipment {
  int sender = 0;
  std::vector<int> receivers;
  std::vector<size_t> offers;
  uint64_t bytes = 0;
};

void ship(const Shipment& shipment, int rank, Relay& relay, const Outlet& outlet, EntrySink& sink) {
  const bool receives = std::ranges::binary_search(shipment.receivers, rank);
  if (shipment.offers.empty() || (!receives && rank != shipment.sender)) return;
  std::vector<int> route = shipment.receivers;
  std::erase(route, shipment.sender);
  route.insert(route.begin(), shipment.sender);

  const auto produce = [&](EntrySink& wire) {
    Fork fork;
    if (route.size() > 1) fork.sinks.push_back(&wire);
    if (receives) fork.sinks.push_back(&sink);
    for (const size_t offer : shipment.offers) {
      outlet.error.attempt([&] { outlet.read(offer, fork); });
      if (fork.open) fork.end(false);
    }
  };
  relay.carry(route, shipment.bytes, produce, sink);
}

}  // namespace

void deliver(const Communicator& group, const std::vector<Offer>& offers, const std::vector<bool>& wanted,
             const Outlet& outlet, const Inlet& inlet) {
  const Demand demand(group, wanted);
  Relay relay(group);
  GuardedSink guarded(inlet.sink, inlet.error);

  // Every rank takes its shipments in one order, so none waits for a rank that waits for it.
  Shipment shipment;
  for (size_t index = 0; index < offers.size(); ++index) {
    std::vector<int> receivers = demand.ranks_for(index);
    if (receivers.empty()) continue;
    if (offers[index].sender != shipment.sender || receivers != shipment.receivers) {
      ship(shipment, group.rank(), relay, outlet, guarded);
      shipment = {.sender = offers[index].sender, .receivers = std::move(receivers)};
    }
    shipment.offers.push_back(index);
    shipment.bytes += offers[index].size;
  }
  ship(shipment, group.rank(), relay, outlet, guarded);
}

}  // namespace preheat
