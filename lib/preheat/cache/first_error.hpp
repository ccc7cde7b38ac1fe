#pragma once

#include <exception>
#include <string>

#include "preheat/cluster/waits.hpp"

namespace preheat {

/// Keeps a rank's own trouble from taking it out of a series of collective calls, which would hang its peers.
class FirstError {
 public:
  /// Does the work unless some has failed before. Only MPI's errors are thrown. Returns whether it was done.
  template <class Work>
  bool attempt(Work&& work) {
    if (failed()) return false;
    try {
      work();
    } catch (const MpiError&) {
      throw;
    } catch (const std::exception& error) {
      message_ = error.what();
    }
    return !failed();
  }

  bool failed() const { return !message_.empty(); }
  const std::string& message() const { return message_; }

 private:
  std::string message_;
};

}  // namespace preheat
