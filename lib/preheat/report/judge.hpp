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

/// Gives hosts to the ranks that never said theirs, from the folder's `placement` file: one host a line, by rank, which
/// whatever starts the launcher may leave there. A file that contradicts any rank is ignored.
void add_planned_hosts(const RunFolder& folder, std::vector<RankRecord>& records);

/// For a rank that is starting: removes what an earlier run left that could be taken for this one's.
void outdate_earlier_run(const RunFolder& folder, int rank, int world);

/// Returns when the folder has a verdict, or its journals show that none will come. A run that is yet to start is
/// waited for.
void await_verdict(const RunFolder& folder);

/// Whether the health phase passed, every rank was accounted for, and whatever failed only leaves the job's caches
/// cold.
bool cluster_is_healthy(const Report& report);
/// The hosts of the culprits, apart from those at which only the job's own code failed.
std::vector<std::string> bad_hosts(const Report& report);

/// The verdict of the folder's newest run: its report.json, or else one worked out from the journals, which never
/// passes.
Report read_verdict(const RunFolder& folder);

}  // namespace preheat
