#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "preheat/config/gemm_architecture.hpp"
#include "preheat/config/gemm_shape.hpp"
#include "preheat/config/setting.hpp"

namespace preheat {

/// When a model is handed to the fallback command.
enum class FallbackUse {
  automatic,  ///< If it has kernels that cannot be derived.
  always,     ///< After the derived kernels.
  only,       ///< In place of them.
  never,
};

/// A model, and the launch flags that decide its shapes. They are known to divide it.
struct GemmModel {
  std::string name;      ///< As it was written.
  std::string location;  ///< A hub id or an absolute path, for the fallback.
  std::string revision;
  Architecture architecture;
  int64_t tp = 1;
  int64_t dp = 1;
  int64_t ep = 1;
  bool dp_attention = false;
  bool deepep = false;
  FallbackUse fallback = FallbackUse::automatic;
  std::vector<std::string> arguments;  ///< For the fallback command.
  bool trust_remote_code = false;

  /// How many ranks share one copy of the attention heads.
  int64_t attention_tp() const { return dp_attention ? tp / dp : tp; }
  /// "deepseek-ai/DeepSeek-V3:8", followed by any other flags.
  std::string text() const;
};

struct FallbackConfig {
  std::vector<std::string> command;  ///< Empty for SGLang's own.
  Seconds timeout{600};
  std::vector<std::string> crash_markers = {"Scheduler hit an exception", "Received sigquit from a child"};
};

/// The `gemm` section.
struct GemmConfig {
  std::vector<GemmModel> models;
  bool core = true;
  bool serving = true;
  std::vector<GemmShape> shapes;    ///< Those that are given outright.
  std::optional<GpuTarget> target;  ///< Empty for the GPU that is present.
  bool fast = false;
  int64_t chunked_prefill_size = 8192;
  std::filesystem::path cache_dir;  ///< Empty for the folder in `cache.local`.
  std::string python;               ///< Empty for the job's.
  int64_t jobs = 0;                 ///< The most compilers on a node; 0 for one on each CPU.
  int64_t memory_per_job = int64_t{1} << 30;
  bool share_headers = true;
  FallbackConfig fallback;
};

/// Reads each model's config.json too.
GemmConfig read_gemm(const Setting& section);

/// The cache folder that an SGLang server would use if it had this process's environment.
std::filesystem::path sglang_cache_folder();

void to_json(nlohmann::json& out, const GemmModel& model);
void from_json(const nlohmann::json& in, GemmModel& model);
void to_json(nlohmann::json& out, const FallbackConfig& section);
void from_json(const nlohmann::json& in, FallbackConfig& section);
void to_json(nlohmann::json& out, const GemmConfig& section);
void from_json(const nlohmann::json& in, GemmConfig& section);

}  // namespace preheat
