#include "preheat/cluster/cluster.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>

#include "preheat/config/error.hpp"

namespace preheat {
namespace {

std::vector<int> number_nodes(const std::vector<std::string>& hosts) {
  std::map<std::string_view, int> numbers;
  std::vector<int> indices;
  for (const std::string& host : hosts) {
    indices.push_back(numbers.try_emplace(host, static_cast<int>(numbers.size())).first->second);
  }
  return indices;
}

}  // namespace

void start_mpi() {
  int provided = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided), "MPI_Init_thread");
  if (provided < MPI_THREAD_MULTIPLE) {
    throw UsageError("this MPI library lacks MPI_THREAD_MULTIPLE, which heartbeats need; use Open MPI 4.1 or later");
  }
}

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string all = text.data();
  return all.substr(0, all.find_first_of(",\n"));  // the rest says where and when it was built
}

std::string full_host_name() {
  std::array<char, 256> buffer{};
  ::gethostname(buffer.data(), buffer.size() - 1);
  return buffer.data();
}

std::string host_name() {
  const std::string full = full_host_name();
  const bool is_address = full.find_first_not_of("0123456789.") == std::string::npos;
  return is_address ? full : full.substr(0, full.find('.'));
}

Cluster::Cluster(Communicator world, RankGrid grid, const std::string& host)
    : world_(std::move(world)),
      grid_(std::move(grid)),
      hosts_(world_.all_gather(host)),
      node_indices_(number_nodes(hosts_)),
      node_(world_.split(node_index(rank()), rank())),
      leaders_(world_.split(leads_node() ? 0 : 1, rank())) {}

Communicator Cluster::group(Axis axis) const {
  return world_.split(grid_.group(rank(), axis).front(), grid_.coordinate(rank(), axis));
}

int Cluster::node_count() const { return std::ranges::max(node_indices_) + 1; }

}  // namespace preheat
