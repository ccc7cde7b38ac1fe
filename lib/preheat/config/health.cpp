#include "preheat/config/health.hpp"

#include "preheat/config/encoding.hpp"
#include "preheat/config/parallel.hpp"
#include "preheat/config/words.hpp"

namespace preheat {
namespace {

double read_rate(const Setting& value) {
  Setting size = value;
  if (lowered(size.scalar).ends_with("/s")) size.scalar.resize(size.scalar.size() - 2);
  for (const std::string_view bits : {"Kb", "Mb", "Gb", "Tb"}) {
    if (size.scalar.ends_with(bits)) value.fail("is in bits, but must be in bytes; 100Gb/s is 12.5GB/s");
  }
  return static_cast<double>(size.bytes());
}

double read_latency(const Setting& value) {
  if (!lowered(value.text()).ends_with("us")) return value.duration().count();
  Setting microseconds = value;
  microseconds.scalar.resize(microseconds.scalar.size() - 2);
  return microseconds.number(1) / 1e6;
}

/// Reads one limit for all groups, or a map from group to limit.
std::map<std::string, double> read_limits(const Setting* setting, double (*read)(const Setting&)) {
  std::map<std::string, double> limits;
  if (setting == nullptr) return limits;
  std::vector<std::string_view> groups(kAxisNames.begin(), kAxisNames.end());
  groups.emplace_back("link");
  const bool by_group = setting->kind == Setting::Kind::map;
  if (by_group) setting->allow_keys(groups);
  for (const std::string_view group : groups) {
    if (const Setting* value = by_group ? setting->find(group) : setting) limits.emplace(group, read(*value));
  }
  return limits;
}

}  // namespace

HealthConfig read_health(const Setting& section) {
  section.allow_keys({"min_free_disk", "min_free_memory", "min_free_shm", "min_open_files", "min_locked_memory",
                      "max_clock_skew", "message_size", "iterations", "slow_factor", "min_bandwidth", "max_latency"});
  HealthConfig config;
  if (const Setting* value = section.find("min_free_disk")) config.min_free_disk = value->bytes();
  if (const Setting* value = section.find("min_free_memory")) config.min_free_memory = value->bytes();
  if (const Setting* value = section.find("min_free_shm")) config.min_free_shm = value->bytes();
  if (const Setting* value = section.find("min_open_files")) config.min_open_files = value->integer(0);
  if (const Setting* value = section.find("min_locked_memory")) config.min_locked_memory = value->bytes();
  if (const Setting* value = section.find("max_clock_skew")) config.max_clock_skew = value->duration();
  if (const Setting* value = section.find("message_size")) {
    config.message_size = value->bytes();
    if (config.message_size < (1 << 10) || config.message_size > (1 << 30)) value->fail("must be from 1KiB to 1GiB");
  }
  if (const Setting* value = section.find("iterations")) config.iterations = value->integer(1, 100'000);
  if (const Setting* value = section.find("slow_factor")) config.slow_factor = value->number(1.1);
  config.min_bandwidth = read_limits(section.find("min_bandwidth"), read_rate);
  config.max_latency = read_limits(section.find("max_latency"), read_latency);
  return config;
}

PREHEAT_ENCODE(HealthConfig, min_free_disk, min_free_memory, min_free_shm, min_open_files, min_locked_memory,
               max_clock_skew, message_size, iterations, slow_factor, min_bandwidth, max_latency)

}  // namespace preheat
