#include "preheat/capture/traffic_log.hpp"

#include <atomic>
#include <utility>

namespace preheat {
namespace {

std::atomic<TrafficLog*> newest_log = nullptr;

}  // namespace

TrafficLog::TrafficLog(Mode mode) : mode_(mode), outer_(newest_log.exchange(this)) {}

TrafficLog::~TrafficLog() { newest_log = outer_; }

TrafficLog* TrafficLog::current() { return newest_log; }

void TrafficLog::add(TrafficCall call) {
  for (TrafficLeg& leg : call) leg.graph = graph;
  calls.push_back(std::move(call));
}

}  // namespace preheat
