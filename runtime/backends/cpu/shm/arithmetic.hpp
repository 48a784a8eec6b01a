// A reduction as the collectives see it: on bytes, with no dtype and so without LibTorch.
#pragma once

#include <cstddef>
#include <span>

namespace idist::detail::shm {

// Writes the result to every output. An output may be one of the inputs. Nothing needs to be aligned.
using Kernel = void (*)(std::span<const std::byte* const> inputs, std::span<std::byte* const> outputs,
                        std::size_t bytes, int divisor);

struct Arithmetic {
  Kernel kernel;
  int divisor;
};

}  // namespace idist::detail::shm
