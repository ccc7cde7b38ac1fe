#include "preheat/config/yaml_documents.hpp"

#include <fmt/format.h>
#include <yaml-cpp/eventhandler.h>

#include <sstream>
#include <utility>

namespace preheat {
namespace {

/// A reading that builds nothing.
class FirstReading : public YAML::EventHandler {
 public:
  FirstReading(std::string_view text, size_t max_values) : text_(text), max_values_(max_values) {}

  const YAML::Mark& last_scalar() const { return last_scalar_; }

  // At a comma outside all brackets, yaml-cpp finds one empty document after another, for ever.
  void OnDocumentStart(const YAML::Mark& mark) override {
    if (std::exchange(last_start_, mark.pos) == mark.pos) throw YAML::ParserException(mark, "a stray comma");
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t, const std::string& value) override {
    last_scalar_ = mark;
    if (++values_ > max_values_) throw YAML::ParserException(mark, fmt::format("more than {} values", max_values_));
    const bool unquoted = tag == "?";
    if (unquoted && value.find(" - ") != std::string::npos && !stands_at(mark, value)) {
      throw YAML::ParserException(mark, "a later line's - would be part of this value; indent a list's items alike");
    }
  }

  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark&, YAML::anchor_t) override {}
  void OnAlias(const YAML::Mark&, YAML::anchor_t) override {}
  void OnSequenceStart(const YAML::Mark&, const std::string&, YAML::anchor_t, YAML::EmitterStyle::value) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const YAML::Mark&, const std::string&, YAML::anchor_t, YAML::EmitterStyle::value) override {}
  void OnMapEnd() override {}

 private:
  /// Whether the value was written as it is, and so not folded from several lines.
  bool stands_at(const YAML::Mark& mark, const std::string& value) const {
    constexpr size_t kRoomForAnchor = 128;
    return text_.substr(mark.pos, value.size() + kRoomForAnchor).find(value) != std::string_view::npos;
  }

  std::string_view text_;
  size_t max_values_;
  size_t values_ = 0;
  int last_start_ = -1;
  YAML::Mark last_scalar_;
};

}  // namespace

std::vector<YAML::Node> load_yaml_documents(const std::string& text, size_t max_values) {
  // yaml-cpp notices an unclosed quote only if the text ends within a line.
  std::istringstream stream(text + "\n#");
  FirstReading reading(text, max_values);
  try {
    for (YAML::Parser parser(stream); parser.HandleNextDocument(reading);) {
    }
  } catch (const YAML::ParserException& error) {
    if (error.msg != YAML::ErrorMsg::EOF_IN_SCALAR) throw;
    throw YAML::ParserException(reading.last_scalar(), "a quote on this line or a later one is never closed");
  }
  return YAML::LoadAll(text);
}

}  // namespace preheat
