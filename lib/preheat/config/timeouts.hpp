#pragma once

#include <nlohmann/json_fwd.hpp>

#include <array>

#include "preheat/config/phase.hpp"
#include "preheat/config/setting.hpp"

namespace preheat {

/// The `timeouts` section.
struct Timeouts {
  Seconds heartbeat{60};  ///< A rank that is silent for this long is lost.
  std::array<Seconds, kPhases.size()> phases = {Seconds(180),  Seconds(600),  Seconds(1800), Seconds(3600),
                                                Seconds(3600), Seconds(1800), Seconds(1800), Seconds(1800)};

  Seconds of(Phase phase) const { return phases.at(static_cast<size_t>(phase)); }
};

Timeouts read_timeouts(const Setting& section);
void to_json(nlohmann::json& out, const Timeouts& section);
void from_json(const nlohmann::json& in, Timeouts& section);

}  // namespace preheat
