#pragma once

#include <vector>

namespace preheat {

/// The CPUs that this process would have if its launcher had not bound it, ascending. A limit that was put on the
/// launcher itself, by taskset or a scheduler, still holds.
std::vector<int> unbound_cpus();

/// How many cores those CPUs are on.
int count_cores(const std::vector<int>& cpus);

}  // namespace preheat
