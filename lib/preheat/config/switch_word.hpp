#pragma once

#include <algorithm>
#include <cctype>
#include <string>

namespace preheat {

/// Whether SGLang and huggingface_hub would take this value of an environment variable for "on".
inline bool means_on(std::string value) {
  std::ranges::transform(value, value.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return value == "1" || value == "true" || value == "yes" || value == "y" || value == "on";
}

}  // namespace preheat
