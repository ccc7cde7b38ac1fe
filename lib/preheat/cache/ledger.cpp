#include "preheat/cache/ledger.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <thread>

#include "preheat/cache/trust.hpp"
#include "preheat/cluster/waits.hpp"

namespace preheat {

Ledger::Ledger(const LocalCache& cache)
    : file_(cache.root() / "ledger-v1"), lock_(open_file(cache.root(), O_RDONLY | O_DIRECTORY)) {
  const Deadline patience = Deadline::after(Seconds(20));  // the holder may be a stopped process
  while (::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK && !patience.passed()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  if (!fs::exists(file_)) return;
  try {
    const std::string sealed = read_file(file_);
    for (ByteReader in(unseal(sealed)); !in.done();) {
      Entry entry = read_entry(in);
      std::string name = entry.name;
      entries_.emplace_hint(entries_.end(), std::move(name), std::move(entry));
    }
  } catch (const DamagedData&) {
    entries_.clear();
  }
}

void Ledger::vouch_for(const Entry& entry) {
  entries_.insert_or_assign(entry.name, entry);
  changed_ = true;
}

void Ledger::forget(const std::string& name) { changed_ = entries_.erase(name) > 0 || changed_; }

void Ledger::save() {
  if (!changed_) return;
  ByteWriter out;
  for (const auto& [name, entry] : entries_) write_entry(out, entry);
  replace_file(file_, seal(std::move(out.bytes)), inherited_mode(file_.parent_path()) & 0666);
  changed_ = false;
}

}  // namespace preheat
