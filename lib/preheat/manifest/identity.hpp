#pragma once

// What makes two launches the same job. A job id, a host name and a port never do.

#include <map>
#include <set>
#include <string>
#include <vector>

#include "preheat/cluster/cluster.hpp"
#include "preheat/config/config.hpp"
#include "preheat/manifest/inputs.hpp"
#include "preheat/process/environment.hpp"

namespace preheat {

/// The job id, first host, master address and port of one launch, as its scheduler and batch script have set them.
class Incidentals {
 public:
  explicit Incidentals(const Environment& variables);

  /// The text with a placeholder for each of them: "logs/{SLURM_JOB_ID}". A small number counts only after a
  /// separator in a longer word, since "2" alone is more likely a size than a job id.
  std::string masked(std::string text) const;
  /// A path of an `earlier` launch, as this launch would have it.
  std::string translated(const std::string& path, const Incidentals& earlier) const;
  const Environment& values() const { return values_; }

 private:
  Environment values_;
};

/// Manifest::launch for this run.
std::map<std::string, std::string> describe_launch(const Config& config, const JobSite& site, const Cluster& cluster);

/// The store's key for the manifest of this command and launch.
std::string manifest_key(const std::vector<std::string>& command, const std::map<std::string, std::string>& launch);

/// Manifest::variables: the named variables or all of them, and in any case those that native code reads.
std::map<std::string, std::string> digest_variables(const Environment& variables, const std::set<std::string>& names,
                                                    bool all, const Incidentals& incidentals);

/// The names whose digests differ. One that a side lacks counts as unset only if that side would have had it.
std::vector<std::string> changed_variables(const Manifest& before, const Manifest& now);

/// What the agent cannot see: the program, a shell script that it runs, and the variables that the script names.
Notes notes_on_command(const std::vector<std::string>& command, const JobSite& site);

}  // namespace preheat
