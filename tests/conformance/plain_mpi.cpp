// plain_mpi [abort|leave]: an ordinary MPI program, which knows nothing of its launcher. The argument is what the last
// rank does in the first generation.
#include <mpi.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0, size = 0, neighbours = 0, sum = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  MPI_Comm node = MPI_COMM_NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
  MPI_Comm_size(node, &neighbours);
  MPI_Barrier(MPI_COMM_WORLD);

  const char* generation = std::getenv("IDIST_GENERATION");
  if (argc > 1 && rank == size - 1 && generation != nullptr && *generation == '0') {
    if (std::string_view(argv[1]) == "abort") MPI_Abort(MPI_COMM_WORLD, 7);
    return 0;
  }
  const int mine = rank + 1;
  MPI_Allreduce(&mine, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  std::printf("rank %d of %d, %d on its node, has %d\n", rank, size, neighbours, sum);
  MPI_Comm_free(&node);
  MPI_Finalize();
}
