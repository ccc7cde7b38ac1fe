#include "preheat/rehearsal/account.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "preheat/report/folding.hpp"

namespace preheat {

void Account::apply(const nlohmann::json& event) {
  const std::string kind = event.at("event");
  const auto text = [&](const char* key) { return event.at(key).get<std::string>(); };
  if (kind == "start" && python == 0) python = event.at("pid");
  if (kind == "torch" || kind == "trainer") {
    if (!training) python = event.at("pid");
    torch_loaded = true;
    training |= kind == "trainer";
  }
  if (kind == "step") steps = std::max(steps, event.at("step").get<int64_t>());
  if (kind == "optimizer") has_optimizer = true;
  if (kind == "call") called = true;
  if (kind == "pause") {
    paused = true;
    held = event.at("held");
  }
  if (kind == "triton_hit") loaded_triton_kernel = true;
  if (kind == "refusal") refusal = text("reason");
  if (kind == "blocked_write") blocked_write = text("path");
  if (kind == "non_finite" && !non_finite) non_finite = {.step = event.at("step"), .parameter = text("parameter")};
  if (kind == "gradients") {
    GradientFinding finding{
        .step = event.at("step"), .parameter = text("parameter"), .difference = event.at("difference")};
    steps_compared = std::max(steps_compared, finding.step);
    if (!largest_difference || finding.difference > largest_difference->difference)
      largest_difference = std::move(finding);
  }
  if (kind == "hit") ++graphs_loaded;
  if (kind == "retrace") ++graphs_retraced;
  if (kind == "compile") graphs_compiled.push_back(fmt::format("{} ({})", text("graph"), text("reason")));
  if (kind == "build") kernels_built.push_back(text("output"));
  if (kind == "error") {
    error = text("message");
    traceback = text("traceback");
  }
}

std::string Account::compiled_text() const {
  return counted(std::ssize(graphs_compiled), "graph") + " and " + counted(std::ssize(kernels_built), "kernel");
}

}  // namespace preheat
