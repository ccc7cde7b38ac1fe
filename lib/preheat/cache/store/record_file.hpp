#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "preheat/cache/store/store.hpp"

namespace preheat {

void write_record(const Store& store, std::string_view key, std::string_view value);

/// The key's value, if it has a sound one. Reading a record keeps it from ageing, and a damaged one is set aside.
std::optional<std::string> read_record(const Store& store, std::string_view key);

/// The value in an open record. Throws DamagedData.
std::string record_value(const fs::path& path, const Descriptor& file);

}  // namespace preheat
