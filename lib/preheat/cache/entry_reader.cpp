#include "preheat/cache/entry_reader.hpp"

#include <elf.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>

#include "preheat/cache/triton_groups.hpp"

namespace preheat {
namespace {

/// An empty descriptor if the file has gone.
Descriptor open_if_there(const std::string& path) {
  Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW));
  if (!file && errno != ENOENT && errno != ENOTDIR && errno != ELOOP) throw_errno("read", path);
  return file;
}

/// A local file system refuses a read lease on a file that is open for writing. Others refuse for other reasons too.
bool is_being_written(const Descriptor& file) {
  ::fcntl(file.get(), F_SETSIG, SIGURG);  // what tells of a broken lease is otherwise SIGIO, which is fatal
  if (::fcntl(file.get(), F_SETLEASE, F_RDLCK) == 0) {
    ::fcntl(file.get(), F_SETLEASE, F_UNLCK);
    return false;
  }
  constexpr std::array<uint32_t, 5> kLocal = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, TMPFS_MAGIC,
                                              OVERLAYFS_SUPER_MAGIC};
  struct statfs system{};
  return errno == EAGAIN && ::fstatfs(file.get(), &system) == 0 &&
         std::ranges::count(kLocal, static_cast<uint32_t>(system.f_type)) > 0;
}

/// Linkers and GCC write these files in place, and a job that loads a part of one crashes.
bool is_cut_short(std::string_view path, std::string_view start, uint64_t size) {
  if (path.ends_with(".gch")) return size == 0 || start.starts_with("gpcWrite");  // GCC's mark until it has finished
  if (!path.ends_with(".so") && !path.ends_with(".cubin")) return false;
  Elf64_Ehdr header{};
  if (size == 0) return true;
  if (!start.starts_with(ELFMAG)) return start.starts_with(std::string_view("\0\0\0\0", SELFMAG));
  if (start.size() < sizeof(header)) return true;
  std::memcpy(&header, start.data(), sizeof(header));
  // The table of sections comes last.
  return header.e_ehsize == sizeof(header) && header.e_shoff + uint64_t{header.e_shnum} * header.e_shentsize > size;
}

}  // namespace

std::string_view EntryReader::read_some(const Descriptor& file, uint64_t limit, const std::string& path) {
  for (;;) {
    const ssize_t count = ::read(file.get(), buffer_.data(), std::min<uint64_t>(buffer_.size(), limit));
    if (count >= 0) return {buffer_.data(), static_cast<size_t>(count)};
    if (errno != EINTR) throw_errno("read", path);
  }
}

Condition EntryReader::inspect_file(EntryFile& file, const std::string& path) {
  const Descriptor input = open_if_there(path);
  if (!input || is_being_written(input)) return Condition::unfinished;
  hasher_.take();
  std::string_view bytes = read_some(input, buffer_.size(), path);
  const bool cut_short = is_cut_short(path, bytes, file.size);
  uint64_t size = 0;
  for (; !bytes.empty(); bytes = read_some(input, buffer_.size(), path)) {
    hasher_.add(bytes);
    size += bytes.size();
  }
  file.digest = hasher_.take();
  if (size != file.size) return Condition::unfinished;
  return cut_short ? Condition::broken : Condition::whole;
}

Condition EntryReader::inspect(Entry& entry, const std::string& place) {
  Condition condition = Condition::whole;
  for (EntryFile& file : entry.files) {
    const Condition found = inspect_file(file, file.under(place));
    if (found == Condition::unfinished) return found;
    if (found == Condition::broken) condition = found;
  }
  return lacks_triton_group(entry) ? Condition::unfinished : condition;
}

bool EntryReader::send(const Entry& entry, const std::string& place, EntrySink& sink) {
  sink.begin(entry);
  check_.begin(entry);
  for (const EntryFile& file : entry.files) {
    const std::string path = file.under(place);
    const Descriptor input = open_if_there(path);
    uint64_t left = file.size;
    while (input && left > 0) {
      const std::string_view bytes = read_some(input, left, path);
      if (bytes.empty()) break;
      check_.add(bytes);
      sink.write(bytes);
      left -= bytes.size();
    }
    if (left > 0) break;
  }
  sink.end(check_.passed());
  return check_.passed();
}

}  // namespace preheat
