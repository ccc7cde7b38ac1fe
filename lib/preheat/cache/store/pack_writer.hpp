#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "preheat/cache/store/pack.hpp"
#include "preheat/cache/store/store.hpp"

struct ZSTD_CCtx_s;

namespace preheat {

/// Adds entries to one cache of a store, as packs. Each pack is committed when it is full, the last by finish().
class PackWriter : public EntrySink {
 public:
  struct Totals {
    std::vector<fs::path> packs;
    int64_t entries = 0;
    int64_t files = 0;
    int64_t bytes = 0;
    int64_t stored_bytes = 0;
  };

  PackWriter(const Store& store, std::string id);

  void begin(const Entry& entry) override;
  void write(std::string_view bytes) override;
  void end(bool whole) override;
  void finish();

  /// Of the packs that are committed.
  const Totals& totals() const { return totals_; }

 private:
  void write_block();
  void append(std::string_view bytes);

  const Store& store_;
  std::string id_;
  std::unique_ptr<ZSTD_CCtx_s, size_t (*)(ZSTD_CCtx_s*)> compressor_;
  std::optional<IncomingFile> file_;
  uint64_t file_size_ = 0;
  size_t file_count_ = 0;
  PackIndex index_;
  PackIndex::Item item_;
  ContentCheck check_;
  std::string block_;
  std::string compressed_;
  Totals totals_;
};

}  // namespace preheat
