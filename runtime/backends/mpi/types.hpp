// Tensors and reductions in MPI's terms. Counts are ints in the MPI 3 that Open MPI 4 offers, so larger ones are
// folded into a datatype, or cut into several calls. Use all of this under the lock.
#pragma once

#include <c10/core/ScalarType.h>
#include <mpi.h>

#include <cstddef>
#include <idist/op.hpp>

namespace idist::detail::mpi {

// Any number of bytes as a count and a type. It may be destroyed as soon as the call that uses it has been posted.
class Bytes {
 public:
  explicit Bytes(std::size_t bytes);
  Bytes(const Bytes&) = delete;
  Bytes& operator=(const Bytes&) = delete;
  ~Bytes();

  int count = 1;
  MPI_Datatype type = MPI_BYTE;
};

struct TypedOp {
  MPI_Datatype type;
  MPI_Op op;
  std::size_t element_bytes;
};

// Throws Error for a pair that has no meaning. Average is a sum that the caller divides.
TypedOp typed_op(c10::ScalarType dtype, Op op);

}  // namespace idist::detail::mpi
