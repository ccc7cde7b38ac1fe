#include "preheat/health/units.hpp"

#include <fmt/format.h>

#include <vector>

namespace preheat {
namespace {

std::string scaled(double value, double step, const std::vector<std::string_view>& units) {
  size_t unit = 0;
  for (; value >= step && unit + 1 < units.size(); ++unit) value /= step;
  return fmt::format("{:.{}f} {}", value, value < 100 && unit > 0 ? 1 : 0, units[unit]);
}

}  // namespace

std::string show_size(double bytes) { return scaled(bytes, 1024, {"B", "KiB", "MiB", "GiB", "TiB"}); }

std::string show_rate(double bytes_per_second) {
  return scaled(bytes_per_second, 1000, {"B/s", "kB/s", "MB/s", "GB/s", "TB/s"});
}

std::string show_time(double seconds) { return scaled(seconds * 1e9, 1000, {"ns", "us", "ms", "s"}); }

}  // namespace preheat
