#include "preheat/config/gemm.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdlib>

#include "preheat/config/encoding.hpp"
#include "preheat/config/hub_config.hpp"
#include "preheat/config/words.hpp"

namespace preheat {
namespace {

constexpr int64_t kMostGpus = 1024;

std::vector<std::string> words_of(const Setting& list) {
  std::vector<std::string> words;
  for (const Setting& item : list.items()) words.push_back(item.text());
  return words;
}

FallbackUse read_fallback_use(const Setting& value) {
  if (const std::optional<bool> on = value.as_switch()) return *on ? FallbackUse::always : FallbackUse::never;
  constexpr std::array<std::string_view, 4> kNames = {"auto", "always", "only", "never"};
  return static_cast<FallbackUse>(value.choice(kNames));
}

/// What the model's flags fail to divide; empty if they fit.
std::string misfit(const GemmModel& model) {
  if (model.dp_attention && model.tp % model.dp != 0) return fmt::format("be shared out by dp {}", model.dp);
  if (model.tp % model.ep != 0) return fmt::format("be shared out by ep {}", model.ep);
  const Architecture& sizes = model.architecture;
  if (sizes.family == Architecture::Family::unknown) return {};
  const int64_t attention = model.attention_tp();
  if (sizes.heads % attention != 0) return fmt::format("divide its {} attention heads", sizes.heads);
  if (sizes.kv_heads > 0 && sizes.kv_heads % attention != 0 && attention % sizes.kv_heads != 0) {
    return fmt::format("divide or repeat its {} KV heads", sizes.kv_heads);
  }
  if (sizes.dense_width % model.tp != 0) return fmt::format("divide its intermediate_size of {}", sizes.dense_width);
  if (sizes.expert_width % (model.tp / model.ep) != 0 ||
      (!model.deepep && sizes.expert_width * sizes.shared_experts % model.tp != 0)) {
    return fmt::format("divide its moe_intermediate_size of {}", sizes.expert_width);
  }
  return {};
}

void check_fit(const GemmModel& model, const Setting& item) {
  if (model.deepep && model.ep != model.tp) item.fail("has deepep, under which ep must equal tp; leave ep out");
  if (const int64_t experts = model.architecture.routed_experts; experts % model.ep != 0) {
    item.fail(fmt::format("is {}, but ep {} does not divide its {} experts", model.name, model.ep, experts));
  }
  const std::string problem = misfit(model);
  if (problem.empty()) return;
  std::vector<int64_t> fitting;
  GemmModel other = model;
  for (other.tp = 1; other.tp <= 128; ++other.tp) {
    if (misfit(other).empty()) fitting.push_back(other.tp);
  }
  item.fail(fmt::format("is {}, but tp {} cannot {}; {}", model.name, model.tp, problem,
                        fitting.empty() ? "change dp or ep" : fmt::format("use tp {}", fmt::join(fitting, ", "))));
}

/// `model` holds the section's defaults.
GemmModel read_gemm_model(const Setting& item, GemmModel model) {
  Setting source = item;
  if (item.kind == Setting::Kind::map) {
    item.allow_keys(
        {"model", "tp", "dp", "dp_attention", "ep", "deepep", "fallback", "arguments", "trust_remote_code"});
    source = item.require("model");
    if (const Setting* value = item.find("tp")) model.tp = value->integer(1, kMostGpus);
    if (const Setting* value = item.find("dp")) model.dp = value->integer(1, kMostGpus);
    if (const Setting* value = item.find("dp_attention")) model.dp_attention = value->boolean();
    if (const Setting* value = item.find("deepep")) model.deepep = value->boolean();
    if (model.deepep) model.ep = model.tp;
    if (const Setting* value = item.find("ep")) model.ep = value->integer(1, kMostGpus);
    if (const Setting* value = item.find("fallback")) model.fallback = read_fallback_use(*value);
    if (const Setting* value = item.find("arguments")) model.arguments = words_of(*value);
    if (const Setting* value = item.find("trust_remote_code")) model.trust_remote_code = value->boolean();
  } else {
    const size_t colon = item.text().rfind(':');
    if (colon == std::string::npos) item.fail(fmt::format("is {0}, but must be MODEL:TP, such as {0}:8", item.text()));
    Setting tp = item;
    tp.path = "the tp of " + item.text();
    tp.scalar = item.text().substr(colon + 1);
    model.tp = tp.integer(1, kMostGpus);
    source.scalar.resize(colon);
  }
  const HubConfig file(source);
  model.name = source.text();
  model.location = file.model();
  model.revision = file.revision();
  if (model.fallback != FallbackUse::only) model.architecture = read_architecture(file);
  check_fit(model, item);
  return model;
}

/// A set's name, or a list of such names and of shapes.
void read_gemm_shapes(GemmConfig& config, const Setting& shapes) {
  bool core = false;
  bool serving = false;
  for (const Setting& item : shapes.items()) {
    if (item.kind == Setting::Kind::map) {
      config.shapes.push_back(read_gemm_shape(item));
      continue;
    }
    constexpr std::array<std::string_view, 3> kSets = {"all", "core", "serving"};
    const std::string_view set = kSets.at(item.choice(kSets));
    core = core || set != "serving";
    serving = serving || set != "core";
  }
  if (core || serving) std::tie(config.core, config.serving) = std::pair(core, serving);
}

void read_fallback(FallbackConfig& config, GemmModel& defaults, const Setting& section) {
  section.allow_keys({"use", "command", "timeout", "crash_markers", "trust_remote_code"});
  if (const Setting* value = section.find("use")) defaults.fallback = read_fallback_use(*value);
  if (const Setting* value = section.find("trust_remote_code")) defaults.trust_remote_code = value->boolean();
  if (const Setting* value = section.find("command")) config.command = words_of(*value);
  if (const Setting* value = section.find("timeout")) config.timeout = value->duration();
  if (const Setting* value = section.find("crash_markers")) {
    config.crash_markers = words_of(*value);
    if (std::ranges::count(config.crash_markers, "") > 0) value->fail("has an empty marker, which any output matches");
  }
}

}  // namespace

std::string GemmModel::text() const {
  std::vector<std::string> flags;
  if (dp_attention) flags.push_back(fmt::format("dp-attention {}", dp));
  if (ep > 1) flags.push_back(fmt::format("{} {}", deepep ? "DeepEP" : "ep", ep));
  return fmt::format("{}:{}{}", name, tp, flags.empty() ? "" : fmt::format(" ({})", fmt::join(flags, ", ")));
}

GemmConfig read_gemm(const Setting& section) {
  section.allow_keys({"models", "shapes", "target", "fast", "chunked_prefill_size", "cache_dir", "python", "jobs",
                      "memory_per_job", "share_headers", "fallback"});
  GemmConfig config;
  const char* fast = std::getenv("SGLANG_JIT_DEEPGEMM_FAST_WARMUP");
  config.fast = fast != nullptr && means_on(fast);
  if (const Setting* value = section.find("fast")) config.fast = value->boolean();
  if (const Setting* value = section.find("shapes")) read_gemm_shapes(config, *value);
  if (const Setting* value = section.find("target"); value != nullptr && !value->is("auto")) {
    config.target = read_gpu_target(*value);
  }
  if (const Setting* value = section.find("chunked_prefill_size")) {
    config.chunked_prefill_size = value->integer(1, 1 << 30);
  }
  if (const Setting* value = section.find("cache_dir")) config.cache_dir = value->file_path();
  if (const Setting* value = section.find("python")) {
    config.python = value->text().find('/') == std::string::npos ? value->text() : value->file_path().string();
  }
  if (const Setting* value = section.find("jobs")) config.jobs = value->integer_or_auto(1, 1 << 16).value_or(0);
  if (const Setting* value = section.find("memory_per_job"))
    config.memory_per_job = std::max<int64_t>(1, value->bytes());
  if (const Setting* value = section.find("share_headers")) config.share_headers = value->boolean();
  GemmModel defaults;
  if (const Setting* fallback = section.find("fallback")) read_fallback(config.fallback, defaults, *fallback);
  if (const Setting* models = section.find("models")) {
    for (const Setting& item : models->items()) config.models.push_back(read_gemm_model(item, defaults));
  }
  if (config.models.empty() && config.shapes.empty()) {
    section.fail("names no model and no shape; add one, such as deepseek-ai/DeepSeek-V3:8");
  }
  return config;
}

std::filesystem::path sglang_cache_folder() {
  constexpr std::pair<const char*, const char*> kPlaces[] = {
      {"SGLANG_DG_CACHE_DIR", ""}, {"DG_JIT_CACHE_DIR", ""}, {"SGLANG_CACHE_DIR", "/deep_gemm"}};
  for (const auto& [variable, rest] : kPlaces) {
    const char* value = std::getenv(variable);
    if (value == nullptr || *value == '\0') continue;
    // DeepGEMM takes a list, and writes to its first folder.
    const std::string folders = value;
    return argument_setting(variable, folders.substr(0, folders.find(':')) + rest).file_path();
  }
  return argument_setting("gemm.cache_dir", "~/.cache/sglang/deep_gemm").file_path();
}

PREHEAT_ENCODE(GemmModel, name, location, revision, architecture, tp, dp, ep, dp_attention, deepep, fallback, arguments,
               trust_remote_code)
PREHEAT_ENCODE(FallbackConfig, command, timeout, crash_markers)
PREHEAT_ENCODE(GemmConfig, models, core, serving, shapes, target, fast, chunked_prefill_size, cache_dir, python, jobs,
               memory_per_job, share_headers, fallback)

}  // namespace preheat
