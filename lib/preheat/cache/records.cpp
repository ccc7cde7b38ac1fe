#include "preheat/cache/records.hpp"

#include "preheat/cache/store/record_file.hpp"

namespace preheat {

bool put_record(const CacheConfig& config, std::string_view key, std::string_view value) {
  if (!config.store) return false;
  const Store store(*config.store, config.allow_other_writers);
  if (!store.create()) return false;
  write_record(store, key, value);
  return true;
}

std::optional<std::string> get_record(const CacheConfig& config, std::string_view key) {
  if (!config.store) return std::nullopt;
  try {
    return read_record(Store(*config.store, config.allow_other_writers), key);
  } catch (const std::runtime_error&) {
    return std::nullopt;  // the restore and publish phases report what is wrong with a store
  }
}

}  // namespace preheat
