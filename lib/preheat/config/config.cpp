#include "preheat/config/config.hpp"

#include "preheat/config/encoding.hpp"

namespace preheat {
namespace {

Setting load_settings(const std::filesystem::path& file, const std::vector<std::string>& overrides) {
  Setting root = file.empty() ? Setting() : Setting::load(file);
  for (const std::string& assignment : overrides) root.override_with(assignment);
  return root;
}

}  // namespace

std::string Config::locate(const UsageError& error) const {
  const auto found = origins.find(error.key());
  return found == origins.end() ? error.what() : found->second + ": " + error.what();
}

Config read_config(const Setting& root) {
  root.allow_keys({"device", "parallel", "job", "cache", "health", "model", "batch", "capture", "gemm", "timeouts"});
  const Setting absent;
  const auto section = [&](std::string_view key) -> const Setting& {
    const Setting* found = root.find(key);
    return found != nullptr ? *found : absent;
  };
  Config config;
  if (const Setting* device = root.find("device")) {
    constexpr std::array<std::string_view, 4> kNames = {"auto", "cpu", "cuda", "xla"};
    config.device = static_cast<DeviceChoice>(device->choice(kNames));
  }
  config.parallel = read_parallel(section("parallel"));
  config.job = read_job(section("job"));
  config.cache = read_cache(section("cache"));
  config.health = read_health(section("health"));
  if (const Setting* model = root.find("model")) config.model = read_model(*model);
  if (const Setting* batch = root.find("batch")) config.batch = read_batch(*batch);
  if (config.batch && config.device == DeviceChoice::xla) config.batch->static_graph = true;
  if (const Setting* capture = root.find("capture")) config.capture = read_capture(*capture);
  if (const Setting* gemm = root.find("gemm")) config.gemm = read_gemm(*gemm);
  config.timeouts = read_timeouts(section("timeouts"));
  config.origins = root.origins();
  return config;
}

Config load_config(const std::filesystem::path& file, const std::vector<std::string>& overrides) {
  return read_config(load_settings(file, overrides));
}

Timeouts load_timeouts(const std::filesystem::path& file, const std::vector<std::string>& overrides) {
  const Setting root = load_settings(file, overrides);
  const Setting* section = root.find("timeouts");
  return section != nullptr ? read_timeouts(*section) : Timeouts();
}

PREHEAT_ENCODE(Config, device, parallel, job, cache, health, model, batch, capture, gemm, timeouts, origins)

std::string encode_config(const Config& config) {
  std::string bytes;
  nlohmann::json::to_cbor(config, bytes);
  return bytes;
}

Config decode_config(const std::string& bytes) { return nlohmann::json::from_cbor(bytes).get<Config>(); }

}  // namespace preheat
