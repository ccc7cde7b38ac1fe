#include "preheat/cluster/communicator.hpp"

#include <algorithm>
#include <exception>
#include <limits>
#include <numeric>

namespace preheat {
namespace {

void release(MPI_Comm* handle) {
  int finalized = 0;
  MPI_Finalized(&finalized);
  // Freeing is collective, and an exception means that the peers may never take part.
  if (*handle != MPI_COMM_WORLD && finalized == 0 && std::uncaught_exceptions() == 0) MPI_Comm_free(handle);
  delete handle;
}

/// One buffer that holds a message from each rank.
struct Parts {
  explicit Parts(const std::vector<int64_t>& sizes) {
    int64_t total = 0;
    for (const int64_t size : sizes) {
      offsets.push_back(static_cast<int>(total));
      counts.push_back(static_cast<int>(size));
      total += size;
    }
    if (total > std::numeric_limits<int>::max()) throw std::length_error("cannot gather more than 2 GiB at once");
    bytes.resize(static_cast<size_t>(total));
  }

  std::vector<std::string> split() const {
    std::vector<std::string> parts;
    for (size_t i = 0; i < counts.size(); ++i) parts.push_back(bytes.substr(offsets[i], counts[i]));
    return parts;
  }

  std::vector<int> counts;
  std::vector<int> offsets;
  std::string bytes;
};

}  // namespace

MPI_Op mpi_op(Reduction reduction) {
  if (reduction == Reduction::sum) return MPI_SUM;
  return reduction == Reduction::min ? MPI_MIN : MPI_MAX;
}

Communicator::Communicator(MPI_Comm handle, std::shared_ptr<Waits> waits)
    : handle_(new MPI_Comm(handle), release), waits_(std::move(waits)) {
  MPI_Comm_set_errhandler(handle, MPI_ERRORS_RETURN);
  MPI_Comm_rank(handle, &rank_);
  MPI_Comm_size(handle, &size_);
}

Communicator Communicator::world() { return {MPI_COMM_WORLD, std::make_shared<Waits>()}; }

Communicator Communicator::duplicate() const {
  MPI_Comm copy = MPI_COMM_NULL;
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Comm_idup(native(), &copy, &request), "MPI_Comm_idup");
  waits_->wait(request, "duplicating a communicator");
  return {copy, waits_};
}

Communicator Communicator::split(int color, int key) const {
  barrier();  // MPI has no split that can be polled, so enter it only once every rank is known to be there
  MPI_Comm part = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split(native(), color, key, &part), "MPI_Comm_split");
  return {part, waits_};
}

Communicator Communicator::split(const std::string& label) const {
  const std::vector<std::string> labels = all_gather(label);
  return split(static_cast<int>(std::ranges::find(labels, label) - labels.begin()), rank_);
}

void Communicator::barrier() const {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(native(), &request), "MPI_Ibarrier");
  waits_->wait(request, "a barrier");
}

void Communicator::broadcast(std::span<std::byte> buffer, int root) const {
  constexpr size_t kChunk = 4 << 20;
  for (size_t offset = 0; offset < buffer.size(); offset += kChunk) {
    const auto count = static_cast<int>(std::min(kChunk, buffer.size() - offset));
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Ibcast(buffer.data() + offset, count, MPI_BYTE, root, native(), &request), "MPI_Ibcast");
    waits_->wait(request, "a broadcast");
  }
}

std::string Communicator::broadcast(std::string bytes, int root) const {
  uint64_t size = bytes.size();
  broadcast(std::as_writable_bytes(std::span(&size, 1)), root);
  bytes.resize(size);
  broadcast(std::as_writable_bytes(std::span(bytes)), root);
  return bytes;
}

std::vector<std::string> Communicator::gather(const std::string& bytes, int root) const {
  const int64_t size = std::ssize(bytes);
  std::vector<int64_t> sizes(rank_ == root ? size_ : 0);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Igather(&size, 1, MPI_INT64_T, sizes.data(), 1, MPI_INT64_T, root, native(), &request), "MPI_Igather");
  waits_->wait(request, "a gather");
  Parts parts(sizes);
  check_mpi(MPI_Igatherv(bytes.data(), static_cast<int>(size), MPI_BYTE, parts.bytes.data(), parts.counts.data(),
                         parts.offsets.data(), MPI_BYTE, root, native(), &request),
            "MPI_Igatherv");
  waits_->wait(request, "a gather");
  return parts.split();
}

std::vector<std::string> Communicator::all_gather(const std::string& bytes) const {
  std::vector<int64_t> sizes(size_);
  sizes[rank_] = std::ssize(bytes);
  all_reduce(sizes, Reduction::sum);
  Parts parts(sizes);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallgatherv(bytes.data(), parts.counts[rank_], MPI_BYTE, parts.bytes.data(), parts.counts.data(),
                            parts.offsets.data(), MPI_BYTE, native(), &request),
            "MPI_Iallgatherv");
  waits_->wait(request, "an all-gather");
  return parts.split();
}

void Communicator::all_reduce(std::span<int64_t> values, Reduction reduction) const {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_INT64_T, mpi_op(reduction),
                           native(), &request),
            "MPI_Iallreduce");
  waits_->wait(request, "an all-reduce");
}

int64_t Communicator::all_reduce(int64_t value, Reduction reduction) const {
  all_reduce(std::span(&value, 1), reduction);
  return value;
}

}  // namespace preheat
