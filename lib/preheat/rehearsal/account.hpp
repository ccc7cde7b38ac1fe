#pragma once

#include <nlohmann/json_fwd.hpp>
#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace preheat {

/// One parameter's gradient at one step.
struct GradientFinding {
  int64_t step = 0;
  std::string parameter;
  double difference = 0;  ///< From the eager pass, as a share of the gradient's norm there.
};

/// What the agent has told of one rank's job in one pass: the sum of its events.
struct Account {
  pid_t python = 0;  ///< The process that trains, or else the last that imported torch, or else the first.
  bool torch_loaded = false;
  bool training = false;  ///< `python` has communicated or stepped.
  int64_t steps = 0;
  bool called = false;                       ///< It has called a compiled function.
  bool paused = false;                       ///< It has gone far enough, and waits to be ended.
  bool held = false;                         ///< It paused only because it needs a rank that has.
  bool has_optimizer = false;                ///< Its steps are those of a torch.optim optimizer.
  bool loaded_triton_kernel = false;         ///< From Triton's cache.
  int64_t graphs_loaded = 0;                 ///< From the cache.
  int64_t graphs_retraced = 0;               ///< Loaded, but only after AOTAutograd traced them again.
  std::vector<std::string> graphs_compiled;  ///< Each one's name, and why it was not in the cache.
  std::vector<std::string> kernels_built;    ///< What each run of a compiler made.
  std::string error;                         ///< The last line of the exception that ended the trainer.
  std::string traceback;
  std::string refusal;        ///< Why the agent cannot rehearse this command.
  std::string blocked_write;  ///< The path that the last exception failed to write to, in the sandbox's read-only part.
  int64_t steps_compared = 0;
  std::optional<GradientFinding> largest_difference;
  std::optional<GradientFinding> non_finite;  ///< The first.

  /// Throws if the event is malformed, and ignores kinds that it does not know.
  void apply(const nlohmann::json& event);

  int64_t compilations() const { return std::ssize(graphs_compiled) + std::ssize(kernels_built); }
  /// "2 graphs and 14 kernels".
  std::string compiled_text() const;
};

}  // namespace preheat
