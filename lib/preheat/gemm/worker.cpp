#include "preheat/gemm/worker.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <thread>

#include "preheat/config/words.hpp"
#include "preheat/files/installation.hpp"
#include "preheat/gemm/failure.hpp"

namespace preheat {
namespace {

std::string put_first(const std::string& item, const std::string& list) {
  return list.empty() ? item : item + ":" + list;
}

/// Neither DeepGEMM's commands nor LD_PRELOAD can hold a path with a space, which Preheat's own may have.
fs::path link_in_scratch(const GemmNode& node, const fs::path& installed) {
  fs::path link = node.scratch / installed.filename();
  if (!fs::is_symlink(link)) fs::create_symlink(installed, link);
  return link;
}

}  // namespace

GemmWorker::GemmWorker(const GemmNode& node, std::string step, const std::string& module, const nlohmann::json& task,
                       const Environment& variables)
    : node_(node), step_(std::move(step)), answer_(node.scratch / (unique_token() + ".answer")) {
  const fs::path task_file = fs::path(answer_).replace_extension(".task");
  replace_file(task_file, task.dump());
  const Descriptor output = open_file(node.log(step_), O_WRONLY | O_CREAT | O_APPEND);
  ChildSpec spec{.command = {node.python.interpreter, "-m", "preheat_gemm." + module, task_file, answer_},
                 .site = node.site,
                 .output = output.get(),
                 .cpus = node.cpus};
  Environment& own = spec.site.variables;
  for (const auto& [name, value] : variables) own[name] = value;
  own["PYTHONPATH"] = put_first(installed_path("share/preheat/gemm"), value_of(own, "PYTHONPATH"));
  own["TMPDIR"] = node.scratch;  // nvcc leaves its files behind when it is killed
  child_.emplace(spec);
}

nlohmann::json GemmWorker::answer() {
  while (!ended()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  const ExitStatus status = *child_->status();
  if (status.success() && fs::exists(answer_)) return nlohmann::json::parse(read_file(answer_));

  const std::string python = node_.python.interpreter;
  const std::string last = read_last_lines(node_.log(step_), 1);
  if (last.starts_with("ModuleNotFoundError")) {
    throw GemmFailure(
        step_, fmt::format("{}: {}; install sgl-deep-gemm and its PyTorch there, or set gemm.python", python, last));
  }
  const bool explained = status.code == 1 && !last.empty();
  throw GemmFailure(step_, explained ? last.substr(0, 400) : python + " " + status.describe(),
                    read_last_lines(node_.log(step_), 12));
}

void require_plain_nvcc(const GemmNode& node) {
  const auto refuse = [&](const std::string& name, std::string_view reason) {
    if (!means_on(value_of(node.site.variables, name))) return;
    throw GemmFailure("compiler",
                      fmt::format("{} is set, {}; unset it, or set gemm.fallback.use to only", name, reason), {},
                      Fault::usage);
  };
  for (const char* name : {"SGL_DG_USE_NVRTC", "SGLANG_DG_USE_NVRTC", "DG_JIT_USE_NVRTC"}) {
    refuse(name, "but NVRTC compiles inside the server's process, under other keys than nvcc's, and cannot be farmed");
  }
  for (const char* name : {"DEBUG", "DUMP_ASM", "DUMP_PTX", "DUMP_SASS", "CHECK_NO_SPILLS", "CHECK_NO_LOCAL_MEMORY"}) {
    for (const char* prefix : {"DG_JIT_", "DJ_JIT_"}) {
      refuse(std::string(prefix) + name, "so DeepGEMM wants more of the compiler than the cubins that are farmed");
    }
  }
  if (!find_program(node.nvcc, node.site)) {
    throw GemmFailure("compiler", fmt::format("there is no nvcc at {}; set CUDA_HOME to the toolkit that the server "
                                              "will use, since its version is part of every key",
                                              node.nvcc.string()));
  }
}

Environment with_stand_in(const GemmNode& node, const std::string& role, const fs::path& cache) {
  return {{"DG_JIT_CACHE_DIR", cache},
          {"DG_JIT_NVCC_COMPILER", link_in_scratch(node, installed_path("libexec/preheat/nvcc-stand-in"))},
          {"PREHEAT_NVCC", node.nvcc},
          {"PREHEAT_NVCC_ROLE", role}};
}

Environment on_declared_gpu(const GemmNode& node, const GpuTarget& target, Environment variables) {
  variables["LD_PRELOAD"] = put_first(link_in_scratch(node, installed_path("lib/preheat/libdeclared_gpu.so")),
                                      value_of(node.site.variables, "LD_PRELOAD"));
  variables["PREHEAT_DECLARED_GPU"] = fmt::format("{} {} {} {} {}", target.capability / 10, target.capability % 10,
                                                  target.sms, target.l2_cache, target.shared_memory);
  variables["CUDA_VISIBLE_DEVICES"] = "0";
  // PyTorch's other allocators need a real driver.
  variables["PYTORCH_CUDA_ALLOC_CONF"] = variables["PYTORCH_ALLOC_CONF"] = "backend:native";
  variables["OMP_NUM_THREADS"] = "1";  // the replay forks
  return variables;
}

}  // namespace preheat
