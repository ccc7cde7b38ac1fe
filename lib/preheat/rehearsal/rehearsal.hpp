#pragma once

#include "preheat/cache/fingerprint.hpp"
#include "preheat/rehearsal/pass_runner.hpp"

namespace preheat {

/// The compile phase. Every method is collective over the world, and puts its findings in the journal.
class Rehearsal {
 public:
  /// The cache must have been prepared. `shared` is what env.sh holds.
  Rehearsal(const PhaseContext& context, const RunFolder& folder, const LocalCache& cache,
            const Fingerprint& fingerprint, const Environment& shared);

  /// Record, replay and prove. Afterwards every node's cache holds all that the job needs on any node.
  void warm();
  /// The prove pass alone, which keeps nothing.
  void verify();

  /// This rank's folder for the agent's files. It goes when this object does.
  const fs::path& scratch() const { return runner_.scratch(); }
  /// Every pass that there can be.
  static std::vector<const Pass*> passes();

 private:
  PassResult run(const Pass& pass, bool keep);
  /// Whether the pass was clean. If not, this rank's part in that goes into the journal.
  bool got_through(const Pass& pass, const PassResult& result);
  bool compiles_something(const PassResult& result);
  /// Whether a proof was clean and had work left to do.
  bool proves_something(const Pass& pass, const PassResult& result);
  bool record();
  bool compile_all_stages();
  bool share();
  void judge_proof(const PassResult& result);
  void sum_up();

  const PhaseContext& context_;
  const LocalCache& cache_;
  const Fingerprint& fingerprint_;
  PassRunner runner_;
  int64_t graphs_compiled_ = 0;
  int64_t kernels_built_ = 0;
  std::vector<std::pair<std::string, double>> seconds_;  ///< By pass.
};

}  // namespace preheat
