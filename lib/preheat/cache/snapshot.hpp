#pragma once

// A snapshot is a list of the entries that the nodes of one fingerprint held, kept in the store as a record. A run's
// snapshot is named by a word for each of its fingerprints.

#include <string>
#include <vector>

#include "preheat/cache/census.hpp"
#include "preheat/cache/store/store.hpp"

namespace preheat {

/// Keeps the list, and returns its word.
std::string save_snapshot(const Store& store, const Fingerprint& fingerprint, std::vector<Build> builds);

}  // namespace preheat
