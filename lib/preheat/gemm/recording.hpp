#pragma once

#include <string>
#include <vector>

#include "preheat/gemm/node.hpp"
#include "preheat/plan/gemm_plan.hpp"

namespace preheat {

/// A call that makes DeepGEMM load a kernel.
struct GemmCall {
  GemmShape shape;
  int64_t m = 0;
  int64_t alignment = 0;  ///< Of a CONTIG group's rows.
};

/// A kernel that DeepGEMM wants, and how it would compile it.
struct Kernel {
  fs::path cubin;                  ///< Relative to a cache. The library chose it, so it stands for the library's key.
  std::vector<std::string> files;  ///< All that the library puts in that folder.
  std::string job;                 ///< What the stand-in for nvcc knows the compile by.
  std::string source;
  std::vector<std::string> flags;
  GemmCall call;

  fs::path entry() const { return cubin.parent_path(); }
  /// The entry's name and the call.
  std::string text() const;
};

struct Recording {
  std::string version;  ///< DeepGEMM's.
  int64_t calls = 0;
  std::vector<Kernel> kernels;  ///< In the order in which they were first needed.
};

/// Makes every call of the plan with a throwaway cache and a compiler that only takes notes. Throws GemmFailure.
Recording record_kernels(const GemmNode& node, const GemmPlan& plan, const GpuTarget& target);

void to_json(nlohmann::json& out, const GemmCall& call);
void from_json(const nlohmann::json& in, GemmCall& call);

}  // namespace preheat
