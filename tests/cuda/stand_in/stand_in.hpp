#pragma once

// A stand-in for the CUDA runtime, cuBLAS and NCCL. It does the work of collectives on the host, late, as a stream
// would, and holds its caller to the call order in NCCL's user guide. It shows that Preheat follows those rules and
// acts on errors; it cannot show that a real GPU behaves so.
//
//   STAND_IN_GPU_UUIDS   the GPUs that this process sees, a letter each
//   STAND_IN_GPU_FOLDER  where ranks leave messages for each other, and where each writes calls-PID.log
//   STAND_IN_GPU_FAULT   one of those that faulty() is asked about

#include <cstddef>
#include <deque>
#include <filesystem>
#include <functional>
#include <mutex>
#include <string>

namespace stand_in {

/// Does what it can of some work, and returns whether all of it is done.
using Step = std::function<bool()>;

/// Held in every call, since aborts come from other threads.
inline std::recursive_mutex mutex;
/// The work on the stream. It advances only when the stream is asked about.
inline std::deque<Step> stream;
inline thread_local bool thread_has_device = false;

bool faulty(const std::string& fault);
std::filesystem::path folder();
std::filesystem::path log_file();
void log(const std::string& line);
/// Logs "VIOLATION: " and the rule, unless it was kept. Returns `kept`.
bool require(bool kept, const std::string& rule);

/// The host address of device memory, which itself can be neither read nor written. Other addresses are unchanged.
std::byte* reachable(const void* address);

size_t live_communicators();
bool nccl_is_enqueuing();

}  // namespace stand_in
