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
  if (kind == "pause") paused = true;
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
