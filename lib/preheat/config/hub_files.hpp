#pragma once

#include <filesystem>
#include <string>

#include "preheat/config/setting.hpp"

namespace preheat {

/// A model's config.json, and how another program would name the same model.
struct ModelFile {
  std::string content;
  std::string model;     ///< A hub id, or the absolute path of the folder that holds the file.
  std::string revision;  ///< Empty unless one was asked for.
};

/// `source` is a file, a folder that holds config.json, or a hub id with an optional @revision. A hub id is looked for
/// in the Hugging Face cache. If it is not there, and HF_HUB_OFFLINE is not set, its config.json alone is downloaded
/// into that cache. Throws UsageError.
ModelFile read_model_file(const Setting& source);

}  // namespace preheat
