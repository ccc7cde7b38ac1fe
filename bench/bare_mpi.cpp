// Starts and finalises MPI as Preheat does, and nothing else.
#include <mpi.h>

int main() {
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  return MPI_Finalize();
}
