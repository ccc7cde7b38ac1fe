#include "gemm_command.hpp"

namespace preheat {
namespace {

/// The text as a YAML string in which a path's reader will find no variable.
std::string literal(const std::string& text) {
  std::string quoted = "'";
  for (const char letter : text) quoted.append(letter == '\'' || letter == '$' ? 2 : 1, letter);
  return quoted + "'";
}

}  // namespace

void GemmOptions::add_to(CLI::App& command) {
  command.add_option("MODELS", models_, "A hub id or a path, and its tensor-parallel size")->type_name("");
  command
      .add_option("--target", target_, "h100, h200, h20, b200, or as in sm_90:114 (default: the GPU that is present)")
      ->type_name("GPU");
  command.add_option("--cache-dir", cache_dir_, "DeepGEMM's cache (default: where SGLang looks)")->type_name("DIR");
  command.add_option("--shapes", shapes_, "all (the default), core or serving")->type_name("SET");
  command.add_flag("--fast", fast_, "Sample the values of M above 1024");
  command.add_option("--jobs", jobs_, "The most compilers on a node (default: one for each CPU)")->type_name("N");
  command.add_option("--fallback", fallback_, "Run SGLang's own script: auto (the default), always, only or never")
      ->type_name("WHEN");
  command.add_flag("--trust-remote-code", trust_remote_code_, "Let the fallback run the models' own code");
  command.footer("Example:\n  preheat gemm deepseek-ai/DeepSeek-V3:8 --target h100");
}

std::vector<std::string> GemmOptions::overrides() const {
  std::vector<std::string> assignments;
  std::string list;
  for (const std::string& model : models_) list += (list.empty() ? "" : ", ") + literal(model);
  if (!list.empty()) assignments.push_back("gemm.models=[" + list + "]");
  const auto assign = [&](const std::string& key, const std::string& value) {
    if (!value.empty()) assignments.push_back("gemm." + key + "=" + literal(value));
  };
  assign("target", target_);
  assign("cache_dir", cache_dir_);
  assign("shapes", shapes_);
  assign("jobs", jobs_);
  assign("fallback.use", fallback_);
  if (fast_) assignments.emplace_back("gemm.fast=true");
  if (trust_remote_code_) assignments.emplace_back("gemm.fallback.trust_remote_code=true");
  return assignments;
}

}  // namespace preheat
