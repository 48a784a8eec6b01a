// The MPI backend is a module of its own, libidist_mpi.so, that is loaded on demand. Merely loading libmpi can install
// signal handlers and memory hooks, which a job on another backend has no use for.
#pragma once

#include <chrono>
#include <vector>

#include "runtime/backends/c10d_fwd.hpp"
#include "runtime/backends/capabilities.hpp"

namespace idist::detail {

inline const Capabilities mpi_capabilities{.name = "mpi", .has_reduce_scatter = true};

// Tags from 0 to this are free for callers of send and recv.
inline constexpr int max_mpi_tag = (1 << 17) - 1;

struct MpiWorld {
  int rank;
  int size;
};

struct MpiModule {
  // Initializes MPI, unless the program has.
  MpiWorld (*start)();
  // Ranks that have failed may never call MPI_Finalize, which would wait for them. After this, nor does this one.
  void (*give_up)();
  // Collective among `ranks`, which are ranks of MPI_COMM_WORLD in ascending order.
  BackendPointer (*make_backend)(const std::vector<int>& ranks, std::chrono::milliseconds timeout);
};

enum class MpiFamily { None, OpenMpi, Mpich };

// The MPI that this build was made with. One family cannot join a job that the other's launcher started.
MpiFamily mpi_family();

// Throws Error if the build has no MPI, or it cannot be loaded here.
const MpiModule& mpi_module();

}  // namespace idist::detail

extern "C" [[gnu::visibility("default")]] const idist::detail::MpiModule idist_mpi_module;
