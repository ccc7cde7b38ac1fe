#include "preheat/run/phases.hpp"

namespace preheat {

void Phases::run(Phase phase) {
  if (phase != Phase::setup) context_.journal.skip(std::string(name(phase)), "not in this build");
}

void Phases::close() {}

}  // namespace preheat
