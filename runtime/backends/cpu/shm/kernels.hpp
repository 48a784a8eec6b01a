// Element-wise reductions, in one version for each kind of vector unit. All versions give the same bits: they combine
// the inputs from first to last, and 16-bit floats in float32 with one rounding at the end.
#pragma once

#include <c10/core/ScalarType.h>

#include <idist/op.hpp>
#include <span>
#include <string_view>

#include "runtime/backends/cpu/shm/node.hpp"

namespace idist::detail::shm {

struct KernelSet {
  std::string_view name;
  // Null for a reduction that has no kernel. Only that of Average uses the divisor.
  Kernel (*find)(c10::ScalarType dtype, Op op);
};

// Those that this processor can run, the fastest first.
std::span<const KernelSet> kernel_sets();

}  // namespace idist::detail::shm
