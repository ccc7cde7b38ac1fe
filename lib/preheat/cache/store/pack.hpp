#pragma once

// A pack is the content of many entries, run together and cut into blocks; then an index; then the index's size. It is
// named for the digest of its index, which holds the digest of each block, so its name vouches for every byte.

#include <cstdint>
#include <string>
#include <vector>

#include "preheat/cache/entry.hpp"
#include "preheat/files/files.hpp"

namespace preheat {

/// The content in every block but a pack's last.
inline constexpr uint64_t kBlockSize = 1 << 20;

struct PackIndex {
  struct Block {
    uint64_t stored_size = 0;  ///< Less than `size` if the block is a zstd frame.
    uint64_t size = 0;
    Digest digest;  ///< Of the bytes as stored.
  };
  struct Item {
    uint64_t offset = 0;  ///< In the content.
    Entry entry;
  };

  std::vector<Block> blocks;
  std::vector<Item> items;

  uint64_t content_size() const { return blocks.empty() ? 0 : (blocks.size() - 1) * kBlockSize + blocks.back().size; }
  std::string encode() const;
  /// Throws DamagedData.
  static PackIndex decode(std::string_view bytes);
};

/// The block that was read last, since the next entry most often lies in it too. One serves any number of packs.
struct BlockBuffer {
  const PackIndex::Block* block = nullptr;
  std::string_view content;
  std::string stored;
  std::string expanded;
};

/// An open pack. On a local file system it stays readable after a trim has removed it.
class Pack {
 public:
  /// Throws std::system_error.
  explicit Pack(fs::path path);

  /// Throws DamagedData or std::system_error, as every read does.
  void read_index();

  const fs::path& path() const { return path_; }
  const Descriptor& file() const { return file_; }
  const PackIndex& index() const { return index_; }
  uint64_t bytes_read() const { return bytes_read_; }

  /// The checked content from `offset` on, up to `limit` bytes or the end of its block.
  std::string_view read_content(uint64_t offset, uint64_t limit, BlockBuffer& buffer);

 private:
  void read_at(uint64_t offset, uint64_t size, std::string& bytes);

  fs::path path_;
  Descriptor file_;
  PackIndex index_;
  std::vector<uint64_t> block_offsets_;
  uint64_t bytes_read_ = 0;
};

}  // namespace preheat
