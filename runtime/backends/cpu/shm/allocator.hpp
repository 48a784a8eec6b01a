// Tensors in this process's heap, which the other ranks of its node reduce and read without a copy.
#pragma once

#include <ATen/core/Tensor.h>

namespace idist::detail::shm {

// Throws idist::Error for memory that it cannot get.
c10::Allocator& allocator();

at::Tensor empty(c10::IntArrayRef sizes, c10::ScalarType dtype);
bool holds(const at::Tensor& tensor);
// Moves the whole storage, so every view of it follows.
void move_in(const at::Tensor& tensor);

}  // namespace idist::detail::shm
