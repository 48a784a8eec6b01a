// The calls of <idist/shared_memory.hpp>.
#include <idist/shared_memory.hpp>

#include "runtime/backends/cpu/shm/allocator.hpp"

namespace idist {

at::Tensor shared_empty(at::IntArrayRef sizes, at::ScalarType dtype) { return detail::shm::empty(sizes, dtype); }

at::Tensor move_to_shared_memory(const at::Tensor& tensor) {
  detail::shm::move_in(tensor);
  return tensor;
}

bool is_in_shared_memory(const at::Tensor& tensor) { return detail::shm::holds(tensor); }

}  // namespace idist
