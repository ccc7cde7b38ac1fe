#include "preheat/gemm/stock.hpp"

#include <elf.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "preheat/cache/digest.hpp"
#include "preheat/cache/records.hpp"
#include "preheat/cache/trust.hpp"

namespace preheat {
namespace {

std::string content_if_any(const fs::path& file) { return fs::is_regular_file(file) ? read_file(file) : ""; }

/// The library's key covers the compiler, the flags and the source, so the store needs no fingerprint beside it. That
/// lets nodes with GPUs use what nodes without them built.
std::string store_key(const Kernel& kernel) { return "deep_gemm " + kernel.cubin.string(); }

}  // namespace

bool is_whole_cubin(std::string_view bytes) {
  Elf64_Ehdr header{};
  if (bytes.size() < sizeof header || !bytes.starts_with(ELFMAG)) return false;
  std::memcpy(&header, bytes.data(), sizeof header);
  const auto holds = [&](uint64_t offset, uint64_t size) {
    return offset <= bytes.size() && size <= bytes.size() - offset;
  };
  return header.e_machine == EM_CUDA && holds(header.e_shoff, uint64_t{header.e_shnum} * header.e_shentsize) &&
         holds(header.e_phoff, uint64_t{header.e_phnum} * header.e_phentsize);
}

Stock::Stock(const GemmNode& node, const std::vector<Kernel>& kernels)
    : node_(node), kernels_(kernels), cubins_(kernels.size()), cached_(kernels.size()) {
  make_folders(waiting_place(0).parent_path());
  for (size_t i = 0; i < kernels.size(); ++i) {
    take_from_cache(i);
    if (!cached(i) && !add(i, content_if_any(waiting_place(i)))) fs::remove(waiting_place(i));
  }
}

void Stock::take_from_cache(size_t index) {
  const Kernel& kernel = kernels_[index];
  const fs::path entry = node_.cache_dir / kernel.entry();
  if (!fs::exists(entry)) return;
  const bool complete = std::ranges::all_of(kernel.files, [&](const auto& file) { return fs::exists(entry / file); });
  cached_[index] = complete && add(index, content_if_any(node_.cache_dir / kernel.cubin));
  if (cached_[index]) return;

  // Moved first, so that a kill cannot leave part of it under its name. Another node may share the folder.
  const fs::path aside = node_.cache_dir / "tmp" / unique_token();
  fs::create_directories(aside.parent_path());
  std::error_code error;
  fs::rename(entry, aside, error);
  if (error && error != std::errc::no_such_file_or_directory) throw fs::filesystem_error("cannot remove", entry, error);
  fs::remove_all(aside);
  node_.journal.warn("damaged kernel", fmt::format("{} was incomplete, and is replaced", entry.string()));
}

bool Stock::add(size_t index, std::string bytes) {
  if (!is_whole_cubin(bytes)) return false;
  cubins_.at(index) = std::move(bytes);
  return true;
}

fs::path Stock::waiting_place(size_t index) const {
  return node_.context.config.cache.local / "gemm-builds" / digest_of(store_key(kernels_.at(index))).hex();
}

std::vector<int64_t> Stock::holders(const Communicator& group) const {
  std::vector<int64_t> ranks;
  for (const std::string& bytes : cubins_) ranks.push_back(bytes.empty() ? group.size() : group.rank());
  group.all_reduce(ranks, Reduction::min);
  return ranks;
}

std::vector<size_t> Stock::lacked_by_all(const Communicator& group) const {
  const std::vector<int64_t> ranks = holders(group);
  std::vector<size_t> lacked;
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (ranks[i] == group.size()) lacked.push_back(i);
  }
  return lacked;
}

int64_t Stock::take_from_store(const Communicator& group) {
  int64_t taken = 0;
  for (const size_t index : lacked_by_all(group)) {
    if (group.rank() != 0) break;
    taken += add(index, get_record(node_.context.config.cache, store_key(kernels_[index])).value_or("")) ? 1 : 0;
  }
  return taken;
}

void Stock::exchange(const Communicator& group) {
  const std::vector<int64_t> senders = holders(group);
  std::vector<int64_t> wanted;
  for (const std::string& bytes : cubins_) wanted.push_back(bytes.empty() ? 1 : 0);
  group.all_reduce(wanted, Reduction::max);
  for (size_t i = 0; i < cubins_.size(); ++i) {
    if (wanted[i] == 0 || senders[i] == group.size()) continue;
    std::string bytes = group.broadcast(cubins_[i], static_cast<int>(senders[i]));
    if (cubins_[i].empty()) add(i, std::move(bytes));
  }
}

void Stock::clear_waiting_places() const {
  for (size_t i = 0; i < kernels_.size(); ++i) fs::remove(waiting_place(i));
}

bool Stock::save_to_store() const {
  const CacheConfig& cache = node_.context.config.cache;
  for (size_t i = 0; i < kernels_.size() && cache.store; ++i) {
    const std::string key = store_key(kernels_[i]);
    if (!get_record(cache, key) && !put_record(cache, key, cubins_[i])) return false;
  }
  return true;
}

}  // namespace preheat
