#pragma once

#include "preheat/device/device.hpp"
#include "preheat/health/link_search.hpp"

namespace preheat {

/// Carries out a LinkSearch among the ranks of `group`, with messages of `bytes`. Collective; all get the same result.
LinkSearch search_links(Device& device, const Communicator& group, size_t bytes, const LinkLimits& limits);

}  // namespace preheat
