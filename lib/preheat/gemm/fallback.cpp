#include "preheat/gemm/fallback.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <set>

#include "preheat/cache/digest.hpp"
#include "preheat/cache/node_traits.hpp"
#include "preheat/gemm/failure.hpp"
#include "preheat/gemm/watched_command.hpp"
#include "preheat/plan/gemm_plan.hpp"
#include "preheat/report/names.hpp"

namespace preheat {
namespace {

using Words = std::vector<std::string>;

constexpr std::string_view kMemoryFolder = "preheat";

/// The model's flags, as the installed SGLang spells them.
Words server_flags(const GemmNode& node, const GemmModel& model) {
  Words words = {"--model", model.location, "--tp", std::to_string(model.tp)};
  const auto add = [&](const Words& more) { words.insert(words.end(), more.begin(), more.end()); };
  if (!model.revision.empty()) add({"--revision", model.revision});
  const bool before_1_0 = node.python.version_of({"sglang"}).value_or("0.").starts_with("0.");
  if (model.dp > 1) add({model.dp_attention && !before_1_0 ? "--attn-dp-size" : "--dp", std::to_string(model.dp)});
  if (model.dp_attention && before_1_0) add({"--enable-dp-attention"});
  if (model.ep > 1) add({"--ep", std::to_string(model.ep)});
  if (model.deepep) add({"--moe-a2a-backend", "deepep"});
  if (node.config.chunked_prefill_size != GemmConfig().chunked_prefill_size) {
    add({"--chunked-prefill-size", std::to_string(node.config.chunked_prefill_size)});
  }
  if (model.trust_remote_code) add({"--trust-remote-code"});
  add({"--model-loader-extra-config", R"({"enable_multithread_load": true, "num_threads": 64})"});
  add(model.arguments);
  return words;
}

/// The files of every kernel in the cache, relative to it.
std::set<std::string> cached_files(const fs::path& cache) {
  std::set<std::string> files;
  for (fs::recursive_directory_iterator item(cache), end; item != end; ++item) {
    const std::string name = item->path().filename();
    if (item.depth() == 0 && (name == "tmp" || name == "locks" || name == kMemoryFolder)) {
      item.disable_recursion_pending();
    } else if (item->is_regular_file()) {
      files.insert(item->path().lexically_relative(cache));
    }
  }
  return files;
}

/// That a command has succeeded. It is a file in the cache, which lists what the cache then held, so removing the cache
/// or any part of it makes the command run again.
class Success {
 public:
  Success(const GemmNode& node, const GemmModel& model, const GpuTraits& gpus, const Words& command)
      : cache_(node.cache_dir) {
    const auto version = [&](const Words& names) { return node.python.version_of(names).value_or("none"); };
    std::error_code absent;
    key_ = {{"command", command},
            {"architecture", model.architecture},
            {"fast", node.config.fast},
            {"python", node.python.version},
            {"sglang", version({"sglang"})},
            {"deep_gemm", version({"sgl_deep_gemm", "deep_gemm"})},
            {"sgl_kernel", version({"sglang_kernel", "sgl_kernel"})},
            {"torch", version({"torch"})},
            {"nvcc", fs::exists(node.nvcc, absent) ? digest_of(read_file(node.nvcc)).hex() : "none"},
            {"gpu", gpus.models}};  // not only the architecture: the SM count is in every kernel's key
    for (const auto& [name, value] : node.site.variables) {
      const bool changes_kernels =
          name.starts_with("DG_") || name.starts_with("DJ_") || name.ends_with("_DG_USE_NVRTC");
      if (changes_kernels && name != "DG_JIT_CACHE_DIR") key_["variables"][name] = value;
    }
    file_ = cache_ / kMemoryFolder / (digest_of(dump_json(key_, 1)).hex() + ".json");
  }

  bool holds() const {
    if (!fs::exists(file_)) return false;
    const nlohmann::json kept = nlohmann::json::parse(read_file(file_), nullptr, false);
    if (!kept.is_object() || !kept.contains("files")) return false;
    return std::ranges::all_of(kept["files"], [&](const nlohmann::json& file) {
      return file.is_string() && fs::exists(cache_ / file.get<std::string>());
    });
  }

  /// Returns false, and keeps nothing, if the cache is empty.
  bool keep() const {
    const std::set<std::string> files = cached_files(cache_);
    if (files.empty()) return false;
    fs::create_directories(file_.parent_path());
    replace_file(file_, dump_json({{"key", key_}, {"files", files}}, 1));
    return true;
  }

 private:
  fs::path cache_;
  nlohmann::json key_;
  fs::path file_;
};

/// What is missing makes the run partial if the model's other kernels were derived, and fails it if none were.
GemmFailure not_covered(const GemmModel& model, std::string_view remedy) {
  const bool in_part = model.architecture.family != Architecture::Family::unknown;
  return {"kernels of " + model.text(),
          fmt::format("{}, and {}", what_is_underived(model), remedy),
          {},
          in_part ? Fault::partial : Fault::own};
}

void run_fallback(const GemmNode& node, const GemmModel& model, const GpuTraits& gpus, const fs::path& log) {
  const FallbackConfig& config = node.config.fallback;
  const std::string check = "fallback for " + model.text();
  const auto& target = node.config.target;
  if (const std::string& here = gpus.architectures;
      target && here != GpuTraits().architectures && here != fmt::format("sm_{}", target->capability)) {
    throw GemmFailure(
        check,
        fmt::format("it builds for this node's GPUs ({}), but the target is sm_{}; run it on the target's", here,
                    target->capability),
        {}, Fault::usage);
  }
  ChildSpec spec{.command = config.command, .site = node.site, .cpus = node.cpus};
  if (spec.command.empty()) spec.command = {node.python.interpreter, "-m", "sglang.compile_deep_gemm"};
  for (std::string& word : server_flags(node, model)) spec.command.push_back(std::move(word));
  const Success success(node, model, gpus, spec.command);
  if (success.holds()) return node.journal.pass(check, "it has succeeded before, and its kernels are still there");

  spec.command.insert(spec.command.end(), {"--timeout", fmt::format("{:.0f}", std::ceil(config.timeout.count()))});
  spec.site.variables["SGLANG_JIT_DEEPGEMM_FAST_WARMUP"] = node.config.fast ? "1" : "0";
  spec.site.variables["PYTHONUNBUFFERED"] = "1";
  node.journal.progress(check);
  const CommandEnd end = run_watched(spec, config, log, fmt::format("{} {}", node.context.cluster.host(), model.name));
  if (end.problem.empty()) {
    node.journal.count("gemm.fallbacks_run", 1);
    if (success.keep()) return node.journal.pass(check, "succeeded");
    return node.journal.warn(check, fmt::format("succeeded, but left no kernel in {}", node.cache_dir.string()));
  }
  const std::string excerpt = read_last_lines(log, 12);
  if (model.fallback == FallbackUse::automatic && excerpt.find("No module named 'sglang'") != std::string::npos) {
    throw not_covered(model, fmt::format("the fallback needs SGLang, which {} lacks; run this on a node that can serve "
                                         "the model, or list its shapes in gemm.shapes",
                                         node.python.interpreter.string()));
  }
  throw GemmFailure(check, fmt::format("it {}; see {}", end.problem, log.string()), excerpt,
                    end.timed_out ? Fault::timeout : Fault::own);
}

}  // namespace

void run_fallbacks(const GemmNode& node) {
  const GpuTraits gpus = std::ranges::any_of(node.config.models, takes_fallback) ? gpu_traits() : GpuTraits();
  int number = 0;
  for (const GemmModel& model : node.config.models) {
    const fs::path log = node.log(fmt::format("fallback-{}", ++number));
    node.attempt([&] {
      if (takes_fallback(model)) return run_fallback(node, model, gpus, log);
      if (!model.architecture.underived.empty()) throw not_covered(model, "its fallback is off");
    });
  }
}

}  // namespace preheat
