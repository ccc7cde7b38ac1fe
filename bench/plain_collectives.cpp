// Times MPI's blocking collectives in plain loops, and prints each one's name and bus bandwidth.
//
//     mpirun -n N plain_collectives BYTES ITERATIONS
#include <mpi.h>

#include <cstdio>
#include <functional>
#include <string>
#include <vector>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  MPI_Init(nullptr, nullptr);
  MPI_Comm world = MPI_COMM_WORLD;
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(world, &rank);
  MPI_Comm_size(world, &ranks);
  const int part = std::stoi(argv[1]) / static_cast<int>(sizeof(float)) / ranks;
  const int whole = part * ranks;
  const int iterations = std::stoi(argv[2]);
  std::vector<float> sent(whole, 1);
  std::vector<float> received(whole);

  const auto measure = [&](const char* name, double bus_factor, const std::function<void()>& operation) {
    operation();
    MPI_Barrier(world);
    const double start = MPI_Wtime();
    for (int i = 0; i < iterations; ++i) operation();
    double seconds = (MPI_Wtime() - start) / iterations;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, world);
    if (rank == 0) std::printf("%s %f\n", name, bus_factor * whole * sizeof(float) / seconds);
  };
  const double share = (ranks - 1.0) / ranks;
  measure("all-reduce", 2 * share, [&] { MPI_Allreduce(MPI_IN_PLACE, sent.data(), whole, MPI_FLOAT, MPI_SUM, world); });
  measure("all-gather", share,
          [&] { MPI_Allgather(sent.data(), part, MPI_FLOAT, received.data(), part, MPI_FLOAT, world); });
  measure("reduce-scatter", share,
          [&] { MPI_Reduce_scatter_block(sent.data(), received.data(), part, MPI_FLOAT, MPI_SUM, world); });
  measure("all-to-all", share,
          [&] { MPI_Alltoall(sent.data(), part, MPI_FLOAT, received.data(), part, MPI_FLOAT, world); });
  measure("sends", 1, [&] {
    MPI_Sendrecv(sent.data(), whole, MPI_FLOAT, (rank + 1) % ranks, 0, received.data(), whole, MPI_FLOAT,
                 (rank + ranks - 1) % ranks, 0, world, MPI_STATUS_IGNORE);
  });
  return MPI_Finalize();
}
