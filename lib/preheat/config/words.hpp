#pragma once

#include <algorithm>
#include <cctype>
#include <string>

namespace preheat {

inline std::string lowered(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

/// Whether SGLang and huggingface_hub would take this value of an environment variable for "on".
inline bool means_on(const std::string& written) {
  const std::string value = lowered(written);
  return value == "1" || value == "true" || value == "yes" || value == "y" || value == "on";
}

}  // namespace preheat
