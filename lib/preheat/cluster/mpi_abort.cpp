#include "preheat/cluster/mpi_abort.hpp"

#include <dlfcn.h>

#include <cstddef>
#include <mutex>
#include <utility>

namespace preheat {
namespace {

std::mutex mutex;
std::function<void()> pending_action;

}  // namespace

void before_mpi_abort(std::function<void()> action) {
  const std::scoped_lock lock(mutex);
  pending_action = std::move(action);
}

}  // namespace preheat

// Open MPI 5 aborts through this call of the PMIx standard. This library comes before PMIx's in the search order.
extern "C" int PMIx_Abort(int status, const char* message, void* processes, size_t count) {
  {
    const std::scoped_lock lock(preheat::mutex);
    if (const auto action = std::exchange(preheat::pending_action, nullptr)) action();
  }
  auto* real = reinterpret_cast<decltype(&PMIx_Abort)>(::dlsym(RTLD_NEXT, "PMIx_Abort"));
  return real != nullptr ? real(status, message, processes, count) : -1;
}
