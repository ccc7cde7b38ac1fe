#include "preheat/capture/step_graphs.hpp"

#include "preheat/capture/graph_table.hpp"
#include "preheat/capture/plan_walk.hpp"

namespace preheat {

StepGraphs::StepGraphs(const TrainingRank& rank) : rank_(*rank.parts_), table_(std::make_unique<GraphTable>()) {}

StepGraphs::~StepGraphs() = default;

void StepGraphs::define(GraphDefinition definition) { table_->define(std::move(definition)); }

void StepGraphs::warm_up(const Training& training) {
  if (!training.step || !training.state) throw CaptureError("the warmup needs both Training::step and Training::state");
  table_->plan(rank_.schedule.plan());
  walk_plan({rank_, *table_, training});
  table_->runner = [](PlannedGraph& graph) { graph.replay(); };
}

void StepGraphs::run(const std::string& name, const GraphKey& key) { table_->run(name, key); }

int64_t StepGraphs::captured() const { return table_->captured(); }

}  // namespace preheat
