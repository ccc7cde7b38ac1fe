#include "preheat/report/rank_record.hpp"

#include <nlohmann/json.hpp>

#include <chrono>

#include "preheat/report/names.hpp"

namespace preheat {

using nlohmann::json;

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string dump_json(const json& value, int indent) {
  return value.dump(indent, ' ', false, json::error_handler_t::replace);
}

json check_to_json(const Check& check) {
  json value = json::object();
  value["phase"] = name(check.phase);
  value["name"] = check.name;
  value["status"] = name(check.status);
  value["detail"] = check.detail;
  if (check.status == Status::fail) value["fault"] = name(check.fault);
  if (check.warning) value["warning"] = true;
  if (!check.excerpt.empty()) value["excerpt"] = check.excerpt;
  return value;
}

Check check_from_json(const json& value) {
  return {.phase = from_name<Phase>(kPhaseNames, value.at("phase")),
          .name = value.at("name"),
          .status = from_name<Status>(kStatusNames, value.at("status")),
          .detail = value.at("detail"),
          .fault = from_name<Fault>(kFaultNames, value.value("fault", "own")),
          .warning = value.value("warning", false),
          .excerpt = value.value("excerpt", "")};
}

void RankRecord::apply(const json& event) {
  const std::string kind = event.at("event");
  const double time = event.at("time");
  constexpr double kLatestTime = 1e11;
  if (time < 0 || time > kLatestTime) throw std::out_of_range("time");
  if (kind == "start" && run.empty()) {
    event.at("rank").get_to(rank);
    event.at("world").get_to(world);
    event.at("host").get_to(host);
    event.at("heartbeat_limit").get_to(heartbeat_limit);
    event.at("run").get_to(run);
    started = time;
  } else if (kind == "joined") {
    joined = true;
  } else if (kind == "placed") {
    for (size_t i = 0; i < kAxes.size(); ++i) event.at(kAxisNames.at(i)).get_to(coordinates.at(i));
    event.at("stages").get_to(stages);
    event.at("device").get_to(device);
    event.at("heartbeat_limit").get_to(heartbeat_limit);
  } else if (kind == "roster") {
    event.at("hosts").get_to(roster);
    event.at("unseen").get_to(unseen);
  } else if (kind == "phase") {
    phases.push_back({.phase = from_name<Phase>(kPhaseNames, event.at("phase")), .started = time});
    activity.clear();
  } else if (kind == "progress") {
    event.at("activity").get_to(activity);
  } else if (kind == "check") {
    checks.push_back(check_from_json(event));
  } else if (kind == "count") {
    constexpr int64_t kLargestCount = int64_t{1} << 42;  // so that the sum over a million ranks cannot overflow
    int64_t& total = counts[event.at("field")];
    const int64_t amount = event.at("amount");
    total = std::clamp<int64_t>(total + std::clamp(amount, -kLargestCount, kLargestCount), 0, kLargestCount);
  } else if (kind == "state") {
    (event.at("of") == "rank" ? rank_states : run_states)[event.at("field")] = dump_json(event.at("value"));
  } else if (kind == "beat") {
    event.at("beat").get_to(beats);
  } else if (kind == "silent") {
    const int64_t other = event.at("rank");
    if (other < 0 || other >= world) throw std::out_of_range("rank");
    silent[static_cast<int>(other)] = event.at("last_beat");
  } else if (kind == "frozen") {
    event.at("seconds").get_to(frozen_for);
  } else if (kind == "end" && ending == Ending::none) {
    ending = from_name<Ending>(kEndingNames, event.at("ending"));
    signal = event.value("signal", "");
    ended = time;
  }
  last_seen = std::max(last_seen, time);
  if (!phases.empty() && !phases.back().finished) {
    phases.back().seconds = std::max(0.0, last_seen - phases.back().started);
    phases.back().finished = kind == "voted";
  }
}

void RankRecord::apply_lines(std::string_view lines) {
  while (!lines.empty()) {
    const size_t end = std::min(lines.find('\n'), lines.size() - 1) + 1;
    try {
      apply(json::parse(lines.substr(0, end)));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the other lines still count
    }
    lines.remove_prefix(end);
  }
}

}  // namespace preheat
