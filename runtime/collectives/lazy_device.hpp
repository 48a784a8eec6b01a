// A lazy device records operations, and runs them at mark_step() or when a value is read. Reading one before the mark
// compiles and runs all that leads to it, and again for the next. Its tensors are dense and have no memory to point to.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/core/Device.h>

#include <cstdint>

#pragma GCC visibility push(default)
namespace idist::detail {

inline bool is_lazy(c10::Device device) { return device.is_xla(); }

// If device() is lazy, these stand for its generator. A seed is a state.
std::uint64_t lazy_random_state();
void set_lazy_random_state(std::uint64_t state);

// Makes it safe to change the gradient of a leaf in place, if that is on a lazy device.
void copy_lazy_gradients(const at::TensorBase& leaf);

}  // namespace idist::detail
#pragma GCC visibility pop
