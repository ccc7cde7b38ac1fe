#pragma once

#include <cstdint>
#include <filesystem>

#include "preheat/config/config.hpp"
#include "preheat/report/journal.hpp"

namespace preheat {

/// Checks what this node has for the job: the cache folder, memory, /dev/shm and the process limits.
void check_resources(const Config& config, Journal& journal);

/// The bytes that the kernel says are available, or the limit of this process's control group if that is less.
/// `root` is the folder that holds proc/ and sys/.
int64_t available_memory(const std::filesystem::path& root = "/");

}  // namespace preheat
