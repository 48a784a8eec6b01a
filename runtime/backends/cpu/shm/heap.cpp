#include "runtime/backends/cpu/shm/heap.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cerrno>

namespace idist::detail::shm {
namespace {

// Never destroyed, since tensors may be. Set with release order, once the heap is whole.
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
  const HeapRegion place = take_room(bytes);
  try {
    Mapping mapping = map(file_, place, bytes);
    use_huge_pages(mapping);
    std::byte* address = mapping.get();
    blocks_.emplace(address, Block{place, std::move(mapping)});
    return address;
  } catch (...) {
    return_room(place, bytes);
    throw;
  }
}

void Heap::release(void* address) {
  const std::lock_guard lock(mutex_);
  const auto block = blocks_.extract(static_cast<std::byte*>(address));
  if (!block) return;
  const HeapRegion place = block.mapped().place;
  const std::size_t bytes = block.mapped().mapping.get_deleter().bytes;
  ::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(place),
              static_cast<off_t>(bytes));
  return_room(place, bytes);
}

HeapRegion Heap::place_of(const void* address) const {
  const auto* first = static_cast<const std::byte*>(address);
  const std::lock_guard lock(mutex_);
  const auto after = blocks_.upper_bound(first);
  if (after == blocks_.begin()) return nowhere;
  const auto& [start, block] = *std::prev(after);
  const auto offset = reinterpret_cast<std::uintptr_t>(first) - reinterpret_cast<std::uintptr_t>(start);
  return offset < block.mapping.get_deleter().bytes ? block.place + offset : nowhere;
}

HeapRegion Heap::take_room(std::size_t bytes) {
  const auto gap = std::ranges::find_if(gaps_, [&](const auto& one) { return one.second >= bytes; });
  if (gap == gaps_.end()) {
    grow(file_, size_ + bytes);
    return std::exchange(size_, size_ + bytes);
  }
  const auto [place, room] = *gap;
  gaps_.erase(gap);
  if (room > bytes) gaps_.emplace(place + bytes, room - bytes);
  return place;
}

void Heap::return_room(HeapRegion place, std::size_t bytes) {
  if (const auto next = gaps_.extract(place + bytes)) bytes += next.mapped();
  const auto gap = gaps_.emplace(place, bytes).first;
  if (gap == gaps_.begin()) return;
  if (auto& [start, room] = *std::prev(gap); start + room == place) {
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

std::byte* PeerHeap::at(HeapRegion place, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (views_.empty() || views_.back().get_deleter().bytes < place + bytes) {
    views_.push_back(map(file_, 0, std::bit_ceil(place + bytes)));
  }
  return views_.back().get() + place;
}

}  // namespace idist::detail::shm
