#pragma once

// The files and folders that a job depends on. An input's name is a kind, a space and an absolute path:
//   content   the bytes of a file, or the absence of one; a large file by its size and time
//   presence  only whether there is a file, a folder or nothing
//   listing   the names in a folder
//   packages  the installed packages in a folder

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "preheat/files/files.hpp"
#include "preheat/manifest/manifest.hpp"

namespace preheat {

/// What the agent noted on one rank, sorted out.
struct Notes {
  std::set<std::string> inputs;
  std::set<std::string> products;  ///< Paths that it wrote before it read them.
  std::set<std::string> variables;
  bool reads_all_variables = false;
};

/// What a job wrote before it read it is its own product, and no input; nor is anything under an `ignored` folder.
Notes read_notes(std::string_view bytes, const std::vector<fs::path>& ignored);

fs::path path_of_input(const std::string& name);

/// How the input is now, on this node. A listing leaves out the `unlisted` paths and Slurm's logs.
std::string state_of_input(const std::string& name, const std::vector<fs::path>& unlisted);
/// Empty unless the input is a file's content.
std::string stamp_of_input(const std::string& name);
bool is_unchanged(const std::string& name, const Input& input, const std::vector<fs::path>& unlisted);

/// "file /jobs/model.py changed", "file /jobs/extra.yaml has appeared", "packages in DIR changed: +triton-3.5.0".
std::string describe_change(const std::string& name, const std::string& before, const std::string& now);

}  // namespace preheat
