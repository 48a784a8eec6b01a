// open_mpi [ACT]: an ordinary program for any Open MPI. ACT is what the last rank does in the first generation.
// It declares what it needs, since CI has the library without its headers.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern char ompi_mpi_comm_world[], ompi_mpi_int[], ompi_mpi_op_sum[], ompi_mpi_info_null[];
int MPI_Init(int*, char***), MPI_Finalize(void), MPI_Abort(void*, int), MPI_Barrier(void*);
int MPI_Comm_rank(void*, int*), MPI_Comm_size(void*, int*), MPI_Comm_split_type(void*, int, int, void*, void**);
int MPI_Allreduce(void*, void*, int, void*, void*, void*), MPI_Send(void*, int, void*, int, int, void*);
int MPI_Get_processor_name(char*, int*);

int main(int argc, char** argv) {
  void *world = ompi_mpi_comm_world, *node;
  int rank, size, neighbours, sum, length;
  char host[256];
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(world, &rank);
  MPI_Comm_size(world, &size);
  MPI_Comm_split_type(world, 0 /* MPI_COMM_TYPE_SHARED */, 0, ompi_mpi_info_null, &node);
  MPI_Comm_size(node, &neighbours);
  MPI_Get_processor_name(host, &length);
  MPI_Barrier(world);

  if (argc > 1 && rank == size - 1 && strcmp(getenv("IDIST_GENERATION"), "0") == 0) {
    if (strcmp(argv[1], "abort") == 0) MPI_Abort(world, 7);
    if (strcmp(argv[1], "misaddress") == 0) MPI_Send(&rank, 1, ompi_mpi_int, size, 0, world);
    if (strcmp(argv[1], "leave") == 0 || system(argv[1]) != 0) return 0;
  }
  int mine = rank + 1;
  MPI_Allreduce(&mine, &sum, 1, ompi_mpi_int, ompi_mpi_op_sum, world);
  printf("rank %d of %d, %d on %s, has %d\n", rank, size, neighbours, host, sum);
  return MPI_Finalize();
}
