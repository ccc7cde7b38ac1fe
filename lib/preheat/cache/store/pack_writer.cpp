#include "preheat/cache/store/pack_writer.hpp"

#include <zstd.h>

#include <new>

namespace preheat {
namespace {

// A pack is what a trim removes and what a killed publish loses, and its index must fit in memory.
constexpr uint64_t kFullSize = 256 << 20;
constexpr size_t kFullFileCount = 100'000;
constexpr int kCompressionLevel = 1;

}  // namespace

PackWriter::PackWriter(const Store& store, std::string id)
    : store_(store), id_(std::move(id)), compressor_(ZSTD_createCCtx(), ZSTD_freeCCtx) {
  if (!compressor_) throw std::bad_alloc();
}

void PackWriter::begin(const Entry& entry) {
  item_ = {.offset = index_.blocks.size() * kBlockSize + block_.size(), .entry = entry};
  check_.begin(item_.entry);
}

void PackWriter::write(std::string_view bytes) {
  check_.add(bytes);
  while (!bytes.empty()) {
    const std::string_view piece = bytes.substr(0, kBlockSize - block_.size());
    block_ += piece;
    bytes.remove_prefix(piece.size());
    if (block_.size() == kBlockSize) write_block();
  }
}

void PackWriter::end(bool whole) {
  if (!whole) return;  // its bytes stay in the pack, and nothing points at them
  if (!check_.passed()) throw DamagedData(item_.entry.name + " was damaged on its way to the store");
  file_count_ += item_.entry.files.size();
  index_.items.push_back(std::move(item_));
  if (file_size_ >= kFullSize || file_count_ >= kFullFileCount) finish();
}

void PackWriter::append(std::string_view bytes) {
  if (!file_) file_.emplace(store_);
  file_->write(bytes);
  file_size_ += bytes.size();
}

void PackWriter::write_block() {
  compressed_.resize(ZSTD_compressBound(kBlockSize));
  const size_t size = ZSTD_compressCCtx(compressor_.get(), compressed_.data(), compressed_.size(), block_.data(),
                                        block_.size(), kCompressionLevel);
  const bool shrank = ZSTD_isError(size) == 0 && size < block_.size();
  const std::string_view stored = shrank ? std::string_view(compressed_).substr(0, size) : std::string_view(block_);
  append(stored);
  index_.blocks.push_back({.stored_size = stored.size(), .size = block_.size(), .digest = digest_of(stored)});
  block_.clear();
}

void PackWriter::finish() {
  if (!index_.items.empty()) {
    if (!block_.empty()) write_block();
    ByteWriter ending{index_.encode()};
    const fs::path path = store_.caches() / id_ / (digest_of(ending.bytes).hex() + ".pack");
    ending.word(ending.bytes.size());
    append(ending.bytes);
    file_->commit(path);

    totals_.packs.push_back(path);
    totals_.entries += std::ssize(index_.items);
    totals_.files += static_cast<int64_t>(file_count_);
    totals_.stored_bytes += static_cast<int64_t>(file_size_);
    for (const PackIndex::Item& item : index_.items) totals_.bytes += static_cast<int64_t>(item.entry.size());
  }
  file_.reset();
  file_size_ = 0;
  file_count_ = 0;
  index_ = {};
  block_.clear();
}

}  // namespace preheat
