#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "preheat/report/check.hpp"

namespace preheat {

/// A check of the gemm phase has failed on this node, in a way that leaves it able to stay in step with the others.
class GemmFailure : public std::runtime_error {
 public:
  GemmFailure(std::string name, const std::string& detail, std::string evidence = {}, Fault kind = Fault::own)
      : std::runtime_error(detail), check(std::move(name)), excerpt(std::move(evidence)), fault(kind) {}

  std::string check;
  std::string excerpt;
  Fault fault;
};

}  // namespace preheat
