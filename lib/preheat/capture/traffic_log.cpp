#include "preheat/capture/traffic_log.hpp"

#include <nlohmann/json.hpp>

#include <atomic>

namespace preheat {
namespace {

std::atomic<TrafficLog*> newest_log = nullptr;

}  // namespace

TrafficLog::TrafficLog() : outer_(newest_log.exchange(this)) {}

TrafficLog::~TrafficLog() { newest_log = outer_; }

TrafficLog* TrafficLog::current() { return newest_log; }

std::string encode_traffic(const Traffic& traffic) {
  nlohmann::json calls = nlohmann::json::array();
  for (const TrafficCall& call : traffic) {
    nlohmann::json& legs = calls.emplace_back(nlohmann::json::array());
    for (const TrafficLeg& leg : call) {
      legs.push_back({leg.channel, leg.parties, leg.operation, leg.role, leg.sent, leg.received});
    }
  }
  return calls.dump();
}

Traffic decode_traffic(const std::string& bytes) {
  Traffic traffic;
  for (const nlohmann::json& legs : nlohmann::json::parse(bytes)) {
    TrafficCall& call = traffic.emplace_back();
    for (const nlohmann::json& leg : legs) call.push_back({leg[0], leg[1], leg[2], leg[3], leg[4], leg[5]});
  }
  return traffic;
}

}  // namespace preheat
