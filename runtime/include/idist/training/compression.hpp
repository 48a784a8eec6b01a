// The form in which gradients travel.
#pragma once

#pragma GCC visibility push(default)
namespace idist {

/// Halves the traffic of float32 gradients, at the price of their precision.
enum class Compression { None, Fp16, Bf16 };

}  // namespace idist
#pragma GCC visibility pop
