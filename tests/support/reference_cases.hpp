#pragma once

#include <nlohmann/json.hpp>

#include <fstream>
#include <string>
#include <vector>

namespace preheat {

/// The cases of a file in tests/data, which has one JSON object a line.
inline std::vector<nlohmann::json> reference_cases(const std::string& name) {
  std::ifstream file(PREHEAT_SOURCE_DIR "/tests/data/" + name);
  std::vector<nlohmann::json> cases;
  for (std::string line; std::getline(file, line);) cases.push_back(nlohmann::json::parse(line));
  if (cases.empty()) throw std::runtime_error("no cases in " + name);
  return cases;
}

}  // namespace preheat
