#pragma once

#include <sys/types.h>

#include "preheat/files/files.hpp"

namespace preheat {

/// A small process that notes in a rank's journal the moment at which the rank dies. A launcher that loses one rank
/// kills the rest, perhaps without warning, and this is what tells the first from the others.
class Witness {
 public:
  explicit Witness(const fs::path& journal);

  /// Sends the witness away, for a rank that is about to end in good order.
  void dismiss();

 private:
  Descriptor lifeline_;
  pid_t pid_;
};

}  // namespace preheat
