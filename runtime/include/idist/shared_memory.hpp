// CPU tensors that the shm backend reduces and sends with no copy. On other backends they are ordinary tensors.
// Each rank's is its own. They need no context and outlive it. Making one costs system calls, so keep them.
#pragma once

#include <ATen/core/Tensor.h>

#pragma GCC visibility push(default)
namespace idist {

/// Like torch::empty. Results computed from it, clone() included, are in ordinary memory.
at::Tensor shared_empty(at::IntArrayRef sizes, at::ScalarType dtype = at::kFloat);

/// Moves the storage of `tensor`, and so all its views, and returns it. Earlier data_ptr() values become invalid.
at::Tensor move_to_shared_memory(const at::Tensor& tensor);

/// Whether it came from one of those two. A forked child shares such a tensor, and gets no copy.
bool is_in_shared_memory(const at::Tensor& tensor);

}  // namespace idist
#pragma GCC visibility pop
