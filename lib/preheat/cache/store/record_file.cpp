#include "preheat/cache/store/record_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "preheat/cache/bytes.hpp"

namespace preheat {

void write_record(const Store& store, std::string_view key, std::string_view value) {
  ByteWriter out;
  out.text(key);
  out.text(value);
  store.put(store.records() / digest_of(key).hex(), seal(std::move(out.bytes)));
}

std::string record_value(const fs::path& path, const Descriptor& file) {
  const std::string sealed = read_all(file, path);
  ByteReader in(unseal(sealed));
  if (digest_of(in.text()).hex() != path.filename()) throw DamagedData("it is not named for its key");
  return std::string(in.text());
}

std::optional<std::string> read_record(const Store& store, std::string_view key) {
  const fs::path path = store.records() / digest_of(key).hex();
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return std::nullopt;
  try {
    std::string value = record_value(path, file);
    if (store.writable()) ::futimens(file.get(), nullptr);
    return value;
  } catch (const DamagedData&) {
    if (store.writable()) store.set_aside(path, file);
    return std::nullopt;
  }
}

}  // namespace preheat
