// The NCCL of the stand-in. Ranks exchange files, so it needs no MPI. It reduces float32 and int64.
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <utility>
#include <vector>

#include "stand_in.hpp"

using namespace stand_in;

struct ncclComm {
  std::string name;
  int rank = 0;
  int size = 0;
  Step background;  ///< Set while the communicator is in progress.
  bool enqueuing = false;
  ncclResult_t error = ncclSuccess;
  bool finalized = false;
  bool gone = false;
  int splits = 0;
  std::map<int, int> sent;
  std::map<int, int> received;

  std::filesystem::path letter(int from, int to, int number) const {
    return folder() / (name + "." + std::to_string(from) + "." + std::to_string(to) + "." + std::to_string(number));
  }

  void send(int peer, const std::string& bytes) {
    const std::filesystem::path path = letter(rank, peer, sent[peer]++);
    std::ofstream(path.string() + ".part", std::ios::binary) << bytes;
    std::filesystem::rename(path.string() + ".part", path);
  }

  std::optional<std::string> receive(int peer) {
    const std::filesystem::path path = letter(peer, rank, received[peer]);
    if (!std::filesystem::exists(path)) return std::nullopt;
    std::ostringstream bytes;
    bytes << std::ifstream(path, std::ios::binary).rdbuf();
    std::filesystem::remove(path);
    ++received[peer];
    return bytes.str();
  }
};

namespace {

using Parts = std::vector<std::string>;

std::deque<ncclComm> communicators;
int group_depth = 0;
ncclComm* group_user = nullptr;
std::deque<Step> group_steps;

size_t bytes_of(size_t count, ncclDataType_t type) {
  return count * (type == ncclUint8 ? 1 : type == ncclBfloat16 ? 2 : type == ncclFloat32 ? 4 : 8);
}

std::string load(const void* address, size_t bytes) { return {reinterpret_cast<char*>(reachable(address)), bytes}; }
void store(void* address, const std::string& bytes) { std::memcpy(reachable(address), bytes.data(), bytes.size()); }

/// Gives every rank's `own()` to `use`, by rank.
Step meeting(ncclComm* comm, const std::function<std::string()>& own, const std::function<void(const Parts&)>& use) {
  return [=, parts = Parts(), posted = false]() mutable {
    for (int peer = 0; !posted && peer < comm->size; ++peer) comm->send(peer, own());
    posted = true;
    while (std::ssize(parts) < comm->size) {
      const auto part = comm->receive(static_cast<int>(parts.size()));
      if (!part) return false;
      parts.push_back(*part);
    }
    use(parts);
    return true;
  };
}

template <class Value>
std::string reduced_as(const Parts& parts, ncclRedOp_t op) {
  std::string result = parts.front();
  auto* total = reinterpret_cast<Value*>(result.data());
  const size_t count = result.size() / sizeof(Value);
  for (size_t rank = 1; rank < parts.size(); ++rank) {
    const auto* values = reinterpret_cast<const Value*>(parts[rank].data());
    std::transform(total, total + count, values, total, [&](Value one, Value other) {
      return op == ncclSum ? one + other : op == ncclMin ? std::min(one, other) : std::max(one, other);
    });
  }
  return result;
}

std::string reduced(const Parts& parts, ncclDataType_t type, ncclRedOp_t op) {
  return type == ncclInt64 ? reduced_as<int64_t>(parts, op) : reduced_as<float>(parts, op);
}

bool usable(const ncclComm* comm) {
  return require(comm != nullptr && !comm->gone, "no call on a communicator that is gone") &&
         require(!comm->background, "no call on a communicator that is in progress") &&
         require(comm->error == ncclSuccess, "only an abort follows an error");
}

/// Nothing completes at the first poll, so a caller that does not poll is found out.
ncclResult_t in_background(ncclComm* comm, const Step& step) {
  comm->background = [step, polls = 0]() mutable { return ++polls > 1 && step(); };
  return ncclInProgress;
}

ncclResult_t launch(ncclComm* comm, const std::deque<Step>& steps) {
  comm->enqueuing = true;
  return in_background(comm, [=] {
    if (faulty("stuck") || faulty("network error") || faulty("peer error")) {
      stream.emplace_back([=] {
        if (!faulty("stuck")) comm->error = faulty("peer error") ? ncclRemoteError : ncclSystemError;
        return false;
      });
    }
    std::ranges::copy(steps, std::back_inserter(stream));
    comm->enqueuing = false;
    return true;
  });
}

/// In a group, sends go first, so that they cannot wait behind receives.
ncclResult_t enqueue(ncclComm* comm, const Step& step, bool first = false) {
  const std::scoped_lock lock(mutex);
  if (!usable(comm) || !require(!comm->finalized, "no operation after a finalize")) return ncclInvalidUsage;
  if (faulty("refused call")) return ncclInternalError;
  if (group_depth == 0) return launch(comm, {step});
  group_user = comm;
  first ? group_steps.push_front(step) : group_steps.push_back(step);
  return ncclSuccess;
}

}  // namespace

size_t stand_in::live_communicators() { return std::ranges::count(communicators, false, &ncclComm::gone); }
bool stand_in::nccl_is_enqueuing() { return std::ranges::any_of(communicators, &ncclComm::enqueuing); }

extern "C" {

const char* ncclGetErrorString(ncclResult_t result) { return result == ncclRemoteError ? "remote error" : "own error"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int made = 0;
  *id = {};
  ("id" + std::to_string(::getpid()) + "-" + std::to_string(++made)).copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  const std::scoped_lock lock(mutex);
  log("ncclCommInitRankConfig");
  require(config != nullptr && config->blocking == 0, "a communicator that may be aborted is non-blocking");
  ncclComm* comm = *out = &communicators.emplace_back(ncclComm{.name = id.internal, .rank = rank, .size = size});
  if (faulty("stuck init")) return in_background(comm, [] { return false; });
  const auto connected = [=](const Parts&) { comm->error = faulty("failed init") ? ncclSystemError : ncclSuccess; };
  return in_background(comm, meeting(comm, [] { return "hello"; }, connected));
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* out, ncclConfig_t* config) {
  const std::scoped_lock lock(mutex);
  log("ncclCommSplit");
  if (!usable(parent)) return ncclInvalidUsage;
  require(stream.empty(), "nothing is outstanding at a split");
  require(config == nullptr || config->blocking == 0, "a communicator that may be aborted is non-blocking");
  *out = nullptr;
  const std::string name = parent->name + "-" + std::to_string(++parent->splits) + "c" + std::to_string(color);
  const auto make = [=](const Parts& parts) {
    ncclComm& child = communicators.emplace_back(ncclComm{.name = name});
    for (const std::string& part : parts) {
      if (std::stoi(part) != color) continue;
      ++child.size;
      child.rank += std::stoi(part.substr(part.find(' '))) < key ? 1 : 0;
    }
    *out = &child;
  };
  const auto own = [=] { return std::to_string(color) + " " + std::to_string(key); };
  in_background(parent, faulty("stuck split") ? Step([] { return false; }) : meeting(parent, own, make));
  return ncclSuccess;  // as the real one says, while the parent is still in progress
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const std::scoped_lock lock(mutex);
  if (!require(comm != nullptr && !comm->gone, "no call on a communicator that is gone")) return ncclInvalidArgument;
  if (comm->background && comm->background()) comm->background = nullptr;
  *state = comm->background ? ncclInProgress : comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const std::scoped_lock lock(mutex);
  log("ncclCommFinalize");
  if (!usable(comm)) return ncclInvalidUsage;
  comm->finalized = true;
  return in_background(comm, [] { return !faulty("stuck finalize"); });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (faulty("slow destroy")) ::sleep(3);
  const std::scoped_lock lock(mutex);
  require(thread_has_device, "a thread chooses its device first");
  log("ncclCommDestroy");
  if (!usable(comm) || !require(comm->finalized, "a destroy, which may block, follows a finalize")) {
    return ncclInvalidUsage;
  }
  comm->gone = true;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const std::scoped_lock lock(mutex);
  log("ncclCommAbort");
  require(thread_has_device, "a thread chooses its device first");
  if (!require(comm != nullptr && !comm->gone, "no call on a communicator that is gone")) return ncclInvalidArgument;
  *comm = {.gone = true};
  stream.clear();
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const std::scoped_lock lock(mutex);
  if (--group_depth > 0 || group_user == nullptr) return ncclSuccess;
  return launch(std::exchange(group_user, nullptr), std::exchange(group_steps, {}));
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t) {
  require(group_depth > 0, "sends and receives that must progress together are in a group");
  const auto send = [=] {
    comm->send(peer, load(from, bytes_of(count, type)));
    return true;
  };
  return enqueue(comm, send, true);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t) {
  return enqueue(comm, [=] {
    const auto bytes = comm->receive(peer);
    if (bytes && require(bytes->size() == bytes_of(count, type), "a receive matches its send")) store(to, *bytes);
    return bytes.has_value();
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t) {
  const auto own = [=] { return load(from, bytes_of(count, type)); };
  return enqueue(comm, meeting(comm, own, [=](const Parts& parts) { store(to, reduced(parts, type, op)); }));
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t) {
  const auto own = [=] { return load(from, bytes_of(count, type)); };
  return enqueue(comm, meeting(comm, own, [=](const Parts& parts) { store(to, parts.at(root)); }));
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t) {
  const size_t bytes = bytes_of(count, type);
  const auto place = [=](const Parts& parts) {
    for (size_t rank = 0; rank < parts.size(); ++rank) store(static_cast<char*>(to) + rank * bytes, parts[rank]);
  };
  return enqueue(comm, meeting(comm, [=] { return load(from, bytes); }, place));
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t) {
  const size_t bytes = bytes_of(count, type);
  const auto keep = [=](const Parts& parts) { store(to, reduced(parts, type, op).substr(comm->rank * bytes, bytes)); };
  return enqueue(comm, meeting(comm, [=] { return load(from, bytes * comm->size); }, keep));
}

}  // extern "C"
