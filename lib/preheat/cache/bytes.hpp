#pragma once

// The encoding of everything that caches keep on disk or send between nodes. docs/cache-store.md fixes it.

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "preheat/cache/digest.hpp"

namespace preheat {

/// Bytes are not what was written.
class DamagedData : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct ByteWriter {
  std::string bytes;

  /// Seven bits a byte, lowest first; the top bit says that more follow.
  void number(uint64_t value);
  /// Eight bytes, lowest first.
  void word(uint64_t value);
  void text(std::string_view value);
  void digest(const Digest& value);
};

/// Reads what a ByteWriter wrote, and throws DamagedData rather than run past the end.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  bool done() const { return rest_.empty(); }
  uint64_t number();
  uint64_t word();
  std::string_view text() { return take(number()); }
  Digest digest();

 private:
  std::string_view take(uint64_t count);

  std::string_view rest_;
};

/// The bytes, followed by their digest.
std::string seal(std::string bytes);
/// What was sealed. Throws DamagedData.
std::string_view unseal(std::string_view sealed);

}  // namespace preheat
