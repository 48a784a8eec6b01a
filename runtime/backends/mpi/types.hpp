// Tensors and reductions in MPI's terms. Counts are ints in the MPI 3 that Open MPI 4 offers, so larger ones are
// folded into a datatype, or cut into several calls. Use all of this under the lock.
#pragma once

#include <c10/core/ScalarType.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <idist/error.hpp>
#include <idist/op.hpp>

#include "runtime/backends/mpi/progress.hpp"

namespace idist::detail::mpi {

// Any number of bytes as a count and a type. It may be destroyed as soon as the call that uses it has been posted.
class Bytes {
 public:
  explicit Bytes(std::size_t bytes) {
    constexpr std::size_t block_bytes = 1 << 30;
    if (bytes <= block_bytes) {
      count = static_cast<int>(bytes);
      return;
    }
    MPI_Datatype block = MPI_DATATYPE_NULL;
    check(MPI_Type_contiguous(block_bytes, MPI_BYTE, &block));
    const std::array lengths = {static_cast<int>(bytes / block_bytes), static_cast<int>(bytes % block_bytes)};
    const std::array<MPI_Aint, 2> offsets = {0, static_cast<MPI_Aint>(bytes - bytes % block_bytes)};
    const std::array<MPI_Datatype, 2> types = {block, MPI_BYTE};
    check(MPI_Type_create_struct(2, lengths.data(), offsets.data(), types.data(), &type));
    check(MPI_Type_commit(&type));
    check(MPI_Type_free(&block));
  }
  Bytes(const Bytes&) = delete;
  Bytes& operator=(const Bytes&) = delete;
  ~Bytes() {
    if (type != MPI_BYTE) MPI_Type_free(&type);
  }

  int count = 1;
  MPI_Datatype type = MPI_BYTE;
};

template <class T, Op Which>
void combine(void* from, void* into, int* count, MPI_Datatype* /*type*/) {
  const T* a = static_cast<const T*>(from);
  T* b = static_cast<T*>(into);
  for (int i = 0; i < *count; ++i) {
    if constexpr (Which == Op::Sum) b[i] = static_cast<T>(a[i] + b[i]);
    if constexpr (Which == Op::Product) b[i] = static_cast<T>(a[i] * b[i]);
    if constexpr (Which == Op::Min) b[i] = std::min(a[i], b[i]);
    if constexpr (Which == Op::Max) b[i] = std::max(a[i], b[i]);
  }
}

template <class T>
MPI_Op own_op(Op op) {
  // In the order of Op.
  static const std::array<MPI_Op, 4> ops = [] {
    constexpr std::array functions = {combine<T, Op::Sum>, combine<T, Op::Product>, combine<T, Op::Min>,
                                      combine<T, Op::Max>};
    std::array<MPI_Op, 4> made{};
    for (std::size_t i = 0; i < made.size(); ++i) check(MPI_Op_create(functions[i], /*commute=*/1, &made[i]));
    return made;
  }();
  return ops.at(static_cast<std::size_t>(op));
}

struct TypedOp {
  MPI_Datatype type;
  MPI_Op op;
  std::size_t element_bytes;
};

// Throws Error for a pair that has no meaning. Average is a sum that the caller divides.
inline TypedOp typed_op(c10::ScalarType dtype, Op op) {
  if (op == Op::Average) op = Op::Sum;
  // In the order of Op.
  const std::array<MPI_Op, 7> ops = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR};
  const MPI_Op native = ops.at(static_cast<std::size_t>(op));
  const std::size_t size = c10::elementSize(dtype);
  // The vectorized sums of Open MPI saturate for small integers, where every other backend wraps around.
  if (dtype == c10::kByte) return {MPI_UINT8_T, op == Op::Sum ? own_op<std::uint8_t>(op) : native, size};
  if (dtype == c10::kChar) return {MPI_INT8_T, op == Op::Sum ? own_op<std::int8_t>(op) : native, size};
  if (dtype == c10::kInt) return {MPI_INT32_T, native, size};
  if (dtype == c10::kLong) return {MPI_INT64_T, native, size};
  if (op <= Op::Max) {
    if (dtype == c10::kFloat) return {MPI_FLOAT, native, size};
    if (dtype == c10::kDouble) return {MPI_DOUBLE, native, size};
    if (dtype == c10::kHalf) return {MPI_UINT16_T, own_op<c10::Half>(op), size};
    if (dtype == c10::kBFloat16) return {MPI_UINT16_T, own_op<c10::BFloat16>(op), size};
  }
  if (op <= Op::Product) {
    if (dtype == c10::kComplexFloat) return {MPI_C_FLOAT_COMPLEX, native, size};
    if (dtype == c10::kComplexDouble) return {MPI_C_DOUBLE_COMPLEX, native, size};
  }
  throw Error(std::string("the MPI process group lacks this reduction for ") + c10::toString(dtype) +
              "; idist::all_reduce has every one that makes sense");
}

}  // namespace idist::detail::mpi
