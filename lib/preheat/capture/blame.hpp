#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "preheat/cluster/communicator.hpp"
#include "preheat/report/journal.hpp"

namespace preheat {

/// Something wrong that a rank has seen.
struct Symptom {
  std::string detail;
  int64_t depth = 0;  ///< How far downstream it is. A symptom is explained by any of a lower depth, on any rank.
};

/// The first rank at fault, and what it saw.
struct Cause {
  int rank = 0;
  std::string detail;
};

/// Collective. Returns nothing if no rank has a symptom. Otherwise every rank fails the check: those with the lowest
/// depth by their own fault, and the others as a consequence. A pass is left for the caller to write.
std::optional<Cause> agree_on_cause(const Communicator& world, Journal& journal, const std::string& check,
                                    const std::optional<Symptom>& symptom);

/// The places of the values that differ from the most common one; all places if several are the most common.
/// `values` must not be empty.
std::vector<size_t> odd_ones_out(const std::vector<std::string>& values);

}  // namespace preheat
