// Tensors in this process's heap, which the other ranks of its node reduce and read without a copy.
#include <ATen/EmptyTensor.h>

#include <cstring>
#include <idist/error.hpp>
#include <idist/shared_memory.hpp>
#include <system_error>

#include "runtime/backends/cpu/shm/heap.hpp"

namespace idist {
namespace {

void release_block(void* address) { detail::shm::Heap::of_this_process().release(address); }

struct HeapAllocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override try {
    std::byte* address = detail::shm::Heap::of_this_process().allocate(bytes);
    return {address, address, release_block, c10::kCPU};
  } catch (const std::system_error& error) {
    throw Error("cannot put " + std::to_string(bytes) + " bytes into shared memory: " + error.what());
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }
};

c10::Allocator& heap_allocator() {
  static auto& instance = *new HeapAllocator;
  return instance;
}

}  // namespace

at::Tensor shared_empty(at::IntArrayRef sizes, at::ScalarType dtype) {
  return at::detail::empty_generic(sizes, &heap_allocator(), c10::DispatchKeySet(c10::DispatchKey::CPU), dtype,
                                   std::nullopt);
}

bool is_in_shared_memory(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && tensor.storage().data_ptr().get_deleter() == release_block;
}

at::Tensor move_to_shared_memory(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || !tensor.has_storage()) {
    throw Error("only a dense tensor on the CPU can move to shared memory");
  }
  if (is_in_shared_memory(tensor)) return tensor;
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  if (!storage.resizable()) throw Error("this tensor does not own its memory, so it cannot move; clone() it first");
  c10::DataPtr moved = heap_allocator().allocate(storage.nbytes());
  if (storage.nbytes() > 0) std::memcpy(moved.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(moved));
  storage.set_allocator(&heap_allocator());
  return tensor;
}

}  // namespace idist
