#pragma once

// Small values that are kept in the store under any key. Each is checksummed, committed by rename, and removed by a
// trim once it has gone unread for long enough. These calls are not collective.

#include <optional>
#include <string>
#include <string_view>

#include "preheat/config/cache.hpp"

namespace preheat {

/// Replaces the key's value. Returns false if there is no store or it is read-only, and throws for any other error.
bool put_record(const CacheConfig& config, std::string_view key, std::string_view value);

/// Nothing if the record is missing or damaged, or if the store is missing, unreadable or not to be trusted.
std::optional<std::string> get_record(const CacheConfig& config, std::string_view key);

}  // namespace preheat
