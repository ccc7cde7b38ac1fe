#include "preheat/health/links.hpp"

#include <fmt/format.h>

#include "preheat/health/link_probe.hpp"
#include "preheat/health/majority.hpp"
#include "preheat/health/units.hpp"

namespace preheat {
namespace {

std::string show_link_rate(const HealthConfig& config, double transfer) {
  return show_rate(static_cast<double>(config.message_size) / transfer);
}

/// `rail` has one rank of each node.
void check_rail(const PhaseContext& context, const Communicator& rail) {
  const HealthConfig& config = context.config.health;
  LinkLimits limits = configured_limits(config, "link");
  limits.slow_factor = config.slow_factor;
  const std::vector<int64_t> ranks = value_of_each(rail, context.cluster.rank());
  const LinkSearch search = search_links(context.device, rail, config.message_size, limits);

  const LinkFinding finding = search.finding(rail.rank());
  if (finding.flaw == LinkFlaw::none) {
    return context.journal.pass("link", fmt::format("{}, latency {}", show_link_rate(config, finding.evidence.transfer),
                                                    show_time(finding.evidence.latency)));
  }
  const std::string& partner = context.cluster.hosts().at(ranks.at(finding.evidence.partner_of(rail.rank())));
  const std::string flaw = describe_flaw(finding, partner, search.usual_transfer(), config, "link");
  if (finding.at_fault) {
    context.journal.fail("link", fmt::format("{}; {} does well with other nodes", flaw, partner));
  } else {
    context.journal.fail("link", flaw + "; no test could tell which end is at fault", Fault::consequence);
  }
}

}  // namespace

LinkLimits configured_limits(const HealthConfig& config, const std::string& group) {
  LinkLimits limits;
  if (config.min_bandwidth.contains(group)) {
    limits.max_transfer = static_cast<double>(config.message_size) / config.min_bandwidth.at(group);
  }
  if (config.max_latency.contains(group)) limits.max_latency = config.max_latency.at(group);
  return limits;
}

std::string describe_flaw(const LinkFinding& finding, const std::string& partner, double usual_transfer,
                          const HealthConfig& config, const std::string& group) {
  const LinkSample& sample = finding.evidence;
  if (finding.flaw == LinkFlaw::wrong_values) {
    return fmt::format("{} values changed on the way to {} and back", sample.wrong, partner);
  }
  if (finding.flaw == LinkFlaw::above_max_latency) {
    return fmt::format("the latency to {} is {}, and health.max_latency is {}", partner, show_time(sample.latency),
                       show_time(config.max_latency.at(group)));
  }
  const std::string found = fmt::format("the link to {} carries {}", partner, show_link_rate(config, sample.transfer));
  if (finding.flaw == LinkFlaw::below_min_bandwidth) {
    return fmt::format("{}, and health.min_bandwidth asks for {}", found, show_rate(config.min_bandwidth.at(group)));
  }
  return fmt::format("{}, against {} between other nodes", found, show_link_rate(config, usual_transfer));
}

void check_links(const PhaseContext& context) {
  const Cluster& cluster = context.cluster;
  if (cluster.node_count() == 1) return;
  context.journal.progress("testing the nodes in pairs");
  // A GPU may have a network card to itself, so each is tested, in turn in case they share one. Cores all share.
  const bool rank_has_own_link = cluster.world().all(context.device.name() != "cpu");
  if (!rank_has_own_link) {
    if (cluster.leads_node()) check_rail(context, cluster.leaders());
    return;
  }
  const Communicator rail = cluster.world().split(cluster.node().rank(), cluster.rank());
  const int64_t rails = cluster.world().all_reduce(cluster.node().size(), Reduction::max);
  for (int64_t turn = 0; turn < rails; ++turn) {
    if (turn == cluster.node().rank() && rail.size() > 1) check_rail(context, rail);
    cluster.world().barrier();
  }
}

}  // namespace preheat
