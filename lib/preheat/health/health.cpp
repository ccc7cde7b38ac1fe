#include "preheat/health/health.hpp"

#include "preheat/health/clocks.hpp"
#include "preheat/health/compute.hpp"
#include "preheat/health/gpus.hpp"
#include "preheat/health/groups.hpp"
#include "preheat/health/links.hpp"
#include "preheat/health/resources.hpp"
#include "preheat/health/versions.hpp"

namespace preheat {

void check_health(const PhaseContext& context) {
  if (context.cluster.leads_node()) {
    context.journal.progress("checking the node");
    check_resources(context.config, context.journal);
    check_gpus(context);
    check_versions(context);
    check_clocks(context);
  }
  check_compute(context);
  check_links(context);
  // One bad rank spoils the collectives of all its groups, which would only bury the finding.
  if (context.cluster.world().any(context.journal.failed())) {
    context.journal.skip("collectives", "an earlier check failed");
    return;
  }
  check_groups(context);
}

}  // namespace preheat
