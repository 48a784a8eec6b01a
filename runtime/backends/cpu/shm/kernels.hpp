// Element-wise reductions, in one version for each kind of vector unit. All versions give the same bits: they combine
// the inputs from first to last, and 16-bit floats in float32 with one rounding at the end.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstddef>
#include <idist/op.hpp>
#include <span>
#include <string_view>

namespace idist::detail::shm {

// Writes the result to every output. An output may be one of the inputs. Nothing needs to be aligned.
using Kernel = void (*)(std::span<const std::byte* const> inputs, std::span<std::byte* const> outputs,
                        std::size_t bytes, int divisor);

struct KernelSet {
  std::string_view name;
  // Null for a reduction that has no kernel. Only that of Average uses the divisor.
  Kernel (*find)(c10::ScalarType dtype, Op op);
};

// Those that this processor can run, the fastest first.
std::span<const KernelSet> kernel_sets();

}  // namespace idist::detail::shm
