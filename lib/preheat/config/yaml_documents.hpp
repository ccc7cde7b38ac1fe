#pragma once

#include <yaml-cpp/yaml.h>

#include <string>
#include <vector>

namespace preheat {

/// YAML::LoadAll, but it also throws a YAML::ParserException for what that would misread or take too long over: an
/// unclosed quote, a list item that is indented too far, a comma outside all brackets, and over `max_values` values.
/// The text must be UTF-8, with no byte-order mark.
std::vector<YAML::Node> load_yaml_documents(const std::string& text, size_t max_values);

}  // namespace preheat
