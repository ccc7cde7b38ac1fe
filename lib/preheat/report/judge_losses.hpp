#pragma once

#include <map>
#include <string>
#include <vector>

#include "preheat/report/rank_record.hpp"

namespace preheat {

/// The ranks that went missing from a run, as far as the records tell.
struct Losses {
  std::map<int, std::string> reasons;  ///< By rank.
  std::vector<std::string> notes;      ///< What happened to the run as a whole, and what cannot be known.
};

/// `explained` says that a failed check already accounts for the run's end, so that a rank is not suspect merely
/// because the launcher took it down before it could sign off.
Losses find_losses(const std::vector<RankRecord>& records, bool explained);

/// The rank's host, by its own word or rank 0's. Empty if neither knows.
std::string host_of(const std::vector<RankRecord>& records, int rank);

}  // namespace preheat
