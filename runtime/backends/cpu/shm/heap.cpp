#include "runtime/backends/cpu/shm/heap.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cerrno>
#include <functional>
#include <utility>

namespace idist::detail::shm {
namespace {

// Never destroyed, since tensors may be. The exchange that sets it pairs with the acquire load of it.
std::atomic<Heap*> own_heap;

// The kernel does not refuse shared pages that it cannot have: it kills a process once they are touched.
void require_could_fit(std::size_t bytes) {
  if (struct sysinfo machine{};
      ::sysinfo(&machine) == 0 && bytes / machine.mem_unit > machine.totalram + machine.totalswap) {
    errno = ENOMEM;
    throw_errno("that is more than this machine has");
  }
}

}  // namespace

Heap& Heap::of_this_process() {
  Heap* heap = own_heap.load(std::memory_order_acquire);
  if (heap) return *heap;
  [[maybe_unused]] static const int registered = ::pthread_atfork(nullptr, nullptr, [] { own_heap = nullptr; });
  auto made = std::make_unique<Heap>();
  return own_heap.compare_exchange_strong(heap, made.get()) ? *made.release() : *heap;
}

std::byte* Heap::allocate(std::size_t bytes) {
  require_could_fit(bytes);
  bytes = round_up(std::max<std::size_t>(bytes, 1), ::getpagesize());
  const std::lock_guard lock(mutex_);
  const HeapOffset offset = take_range(bytes);
  try {
    Mapping mapping = map(file_, offset, bytes);
    use_huge_pages(mapping);
    std::byte* address = mapping.get();
    blocks_.emplace(address, Block{offset, std::move(mapping)});
    return address;
  } catch (...) {
    free_range(offset, bytes);
    throw;
  }
}

void Heap::release(void* address) {
  const std::lock_guard lock(mutex_);
  const auto block = blocks_.extract(static_cast<std::byte*>(address));
  if (!block) return;
  const HeapOffset offset = block.mapped().offset;
  const std::size_t bytes = block.mapped().mapping.get_deleter().bytes;
  ::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
              static_cast<off_t>(bytes));
  if (!block.mapped().is_quarantined) free_range(offset, bytes);
}

const std::byte* Heap::shared_block_of(const void* address) const {
  const auto after = blocks_.upper_bound(static_cast<const std::byte*>(address));
  if (after == blocks_.begin()) return nullptr;
  const auto& [start, block] = *std::prev(after);
  const bool is_inside = std::less<const void*>()(address, start + block.mapping.get_deleter().bytes);
  return is_inside && !block.is_quarantined ? start : nullptr;
}

HeapOffset Heap::offset_of(const void* address) const {
  const std::lock_guard lock(mutex_);
  const std::byte* start = shared_block_of(address);
  return start ? blocks_.at(start).offset + (static_cast<const std::byte*>(address) - start) : not_in_heap;
}

void Heap::quarantine(const void* address) {
  const std::lock_guard lock(mutex_);
  const std::byte* start = shared_block_of(address);
  if (!start) return;
  Block& block = blocks_.at(start);
  block.is_quarantined = true;
  make_private(block.mapping, file_, block.offset);
}

HeapOffset Heap::take_range(std::size_t bytes) {
  const auto gap = std::ranges::find_if(gaps_, [&](const auto& one) { return one.second >= bytes; });
  if (gap == gaps_.end()) {
    grow(file_, size_ + bytes);
    return std::exchange(size_, size_ + bytes);
  }
  const auto [offset, room] = *gap;
  gaps_.erase(gap);
  if (room > bytes) gaps_.emplace(offset + bytes, room - bytes);
  return offset;
}

void Heap::free_range(HeapOffset offset, std::size_t bytes) {
  if (const auto next = gaps_.extract(offset + bytes)) bytes += next.mapped();
  const auto gap = gaps_.emplace(offset, bytes).first;
  if (gap == gaps_.begin()) return;
  if (auto& [start, room] = *std::prev(gap); start + room == offset) {
    room += bytes;
    gaps_.erase(gap);
  }
}

std::shared_ptr<PeerHeap> PeerHeap::open(Descriptor file) {
  static std::mutex mutex;
  static auto& opened = *new std::map<ino_t, std::weak_ptr<PeerHeap>>;
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) throw_errno("fstat");
  const std::lock_guard lock(mutex);
  std::erase_if(opened, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<PeerHeap> heap = opened[status.st_ino].lock();
  if (!heap) opened[status.st_ino] = heap = std::make_shared<PeerHeap>(std::move(file));
  return heap;
}

std::byte* PeerHeap::at(HeapOffset offset, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (views_.empty() || views_.back().get_deleter().bytes < offset + bytes) {
    views_.push_back(map(file_, 0, std::bit_ceil(offset + bytes)));
  }
  return views_.back().get() + offset;
}

}  // namespace idist::detail::shm
