#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "preheat/config/hub_files.hpp"

namespace preheat {

/// A model's config.json, as published on the Hugging Face hub. Every error is a UsageError that blames the setting
/// which named the file.
class HubConfig {
 public:
  /// The spellings of one field, of which the first that has a value counts. "a.b" is the member b of a.
  using Names = std::initializer_list<std::string_view>;

  /// `source` is what read_model_file takes.
  explicit HubConfig(Setting source);

  const std::string& model() const { return file_.model; }
  const std::string& revision() const { return file_.revision; }

  /// A field of the language model: that of `text_config`, or else that of the top level. A null counts as missing.
  const nlohmann::json* find(Names names) const;
  std::optional<int64_t> integer(Names names, int64_t min, int64_t max) const;
  std::optional<double> positive_number(Names names) const;
  std::optional<bool> boolean(Names names) const;
  std::optional<std::string> text(Names names) const;

  /// Throws "ORIGIN: KEY is SOURCE, `problem`".
  [[noreturn]] void fail(std::string_view problem) const;

 private:
  /// So that numbers and switches may be written in all the ways that a config's may.
  template <class Read>
  auto read_as_setting(Names names, std::string_view expected, Read read) const;
  [[noreturn]] void reject(Names names, std::string_view expected) const;

  Setting source_;
  ModelFile file_;
  nlohmann::json document_;
};

}  // namespace preheat
