#include "runtime/backends/load_module.hpp"
#include "runtime/backends/mpi/module.hpp"

namespace idist::detail {

MpiFamily mpi_family() { return MpiFamily::IDIST_MPI_FAMILY; }

const MpiModule& mpi_module() {
  if (mpi_family() == MpiFamily::None) throw Error("idist was built without MPI; build it again where CMake finds one");
  static const void* const loaded = load_module("libidist_mpi.so", "idist_mpi_module", "MPI");
  return *static_cast<const MpiModule*>(loaded);
}

}  // namespace idist::detail
