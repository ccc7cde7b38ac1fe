#pragma once

#include <algorithm>
#include <cstdint>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace preheat {

/// Makes damaged copies of sample YAML or JSON texts.
class Mutator {
 public:
  Mutator(std::vector<std::string> samples, uint32_t seed) : samples_(std::move(samples)), bits_(seed) {}

  std::string next() {
    std::string text = pick(samples_);
    for (size_t changes = 1 + below(3); changes > 0; --changes) change(text);
    return text;
  }

  /// Input that was accepted is a start from which to get further. It is forgotten now and then, or all of it would
  /// wear down to what is always accepted, such as comments.
  void keep(const std::string& text) {
    constexpr size_t kMostKept = 500;
    if (text.size() > 2 * samples_.front().size() + 4096 || text.size() < 40) return;
    if (samples_.size() == originals_ + kMostKept) samples_.resize(originals_);
    samples_.push_back(text);
  }

 private:
  size_t below(size_t limit) { return bits_() % limit; }
  const std::string& pick(const std::vector<std::string>& list) { return list[below(list.size())]; }

  void change(std::string& text) {
    // clang-format off
    static const std::vector<std::string> kValues = {
        "0", "-1", "1", "2", "3", "7", "64", "4096", "2147483647", "2147483648", "9223372036854775807", "0.5", "1e18",
        "1e308", "-1e308", "null", "true", "[]", "{}", "\"\"", "\"8\"", "[0]", "1_0", "nan", "NaN", "auto"};
    static const std::vector<std::string> kMarks = {
        "\n", "\r", "\t", " ", "\"", "'", "[", "]", "{", "}", ",", ": ", "- ", "? ", "&a ", "*a", "<<: ", "!", "|", ">",
        "%", "\n---\n", "\n...\n", "$", "${", "\\", "\xff", "\xc2\xa0", "\\ud800", "\\0", "#", "~", "//", "/*", "*/"};
    // clang-format on
    const size_t place = below(8) == 0 ? below(2) * text.size() : below(text.size() + 1);
    const size_t kind = below(12);
    if (kind < 5) {  // another value where a number was, which keeps the syntax whole
      const size_t start = text.find_first_of("0123456789", place);
      if (start != std::string::npos)
        text.replace(start, text.find_first_not_of("0123456789._", start) - start, pick(kValues));
    } else if (kind < 8) {
      const std::string& mark = pick(kMarks);
      for (size_t count = below(32) == 0 ? below(3000) : 1; count > 0; --count) text.insert(place, mark);
    } else if (kind == 8) {
      text.erase(place, below(4) == 0 ? text.size() : below(24));
    } else if (kind == 9) {
      text.replace(place, 1, 1, static_cast<char>(bits_()));
    } else {  // a line less, or one from elsewhere
      const std::string& other = pick(samples_);
      const auto [start, length] = line_at(text, place);
      const auto [other_start, other_length] = line_at(other, below(other.size()));
      kind == 10 ? text.erase(start, length) : text.insert(start, other, other_start, other_length);
    }
  }

  static std::pair<size_t, size_t> line_at(const std::string& text, size_t within) {
    const size_t start = text.rfind('\n', within) + 1;
    return {start, std::min(text.find('\n', start), text.size() - 1) + 1 - start};
  }

  std::vector<std::string> samples_;
  size_t originals_ = samples_.size();
  std::mt19937 bits_;
};

}  // namespace preheat
