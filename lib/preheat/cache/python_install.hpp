#pragma once

#include <optional>
#include <string>
#include <vector>

#include "preheat/files/files.hpp"
#include "preheat/process/environment.hpp"

namespace preheat {

/// The Python that a command will run, as far as its files tell.
struct PythonInstall {
  fs::path interpreter;                   ///< With its links left as they are, since they decide which venv it is.
  std::string version;                    ///< "3.13.1", or as much of that as is known.
  std::vector<fs::path> package_folders;  ///< Where imports are looked for, in order, but for the standard library.

  /// The version of the first of these distributions that is installed. Names are spelled as in a .dist-info folder.
  std::optional<std::string> version_of(const std::vector<std::string>& distributions) const;
  /// The folder that importing this package would load.
  std::optional<fs::path> find_package(const std::string& name) const;
};

/// The command's own interpreter, else the one that its script's first line names, else the one on the job's PATH.
std::optional<PythonInstall> find_python(const std::vector<std::string>& command, const JobSite& site);

}  // namespace preheat
