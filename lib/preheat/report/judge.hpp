#pragma once

#include <string>
#include <vector>

#include "preheat/report/rank_record.hpp"
#include "preheat/report/report.hpp"
#include "preheat/report/run_folder.hpp"

namespace preheat {

/// The verdict that follows from the records, which are by rank. A rank that said nothing has an empty record.
/// Only a run in which every rank finished can pass.
Report judge(const std::vector<RankRecord>& records);

/// The rank's record from its journal; an empty one if there is no journal of this run.
RankRecord read_journal(const RunFolder& folder, int rank, const std::string& run);

/// The verdict of the folder's newest run: its report.json, or else one worked out from the journals, which never
/// passes.
Report read_verdict(const RunFolder& folder);

}  // namespace preheat
