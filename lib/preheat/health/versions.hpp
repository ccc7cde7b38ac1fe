#pragma once

#include "preheat/device/phase_context.hpp"

namespace preheat {

/// Fails a node whose software differs from that of most nodes, and warns of one whose hardware or compiler does.
/// Collective over the leaders.
void check_versions(const PhaseContext& context);

}  // namespace preheat
