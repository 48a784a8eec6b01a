// The memory of shared tensors. Each process has one heap, which outlives its groups. Ranks of a node pass each other
// their heaps when they form a group, and from then on name a tensor by its offset in the heap.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "runtime/backends/cpu/shm/memory.hpp"

namespace idist::detail::shm {

using HeapOffset = std::uint64_t;
inline constexpr HeapOffset not_in_heap = ~HeapOffset{0};

// Safe from any thread.
class Heap {
 public:
  // In a forked child this is a new one, and the parent's is never touched.
  static Heap& of_this_process();

  const Descriptor& file() const { return file_; }
  // Whole pages, which release() gives back to the system. Throws std::system_error.
  std::byte* allocate(std::size_t bytes);
  // Ignores what an ancestor allocated.
  void release(void* address);
  HeapOffset offset_of(const void* address) const;
  // Takes the block around `address` out of the peers' reach, with its address and contents unchanged. Its range of
  // the file is never used again, since a peer that was paused may write there at any later time.
  void quarantine(const void* address);

 private:
  struct Block {
    HeapOffset offset;
    Mapping mapping;
    bool is_quarantined = false;
  };

  // The start of the block around `address`, unless it is quarantined; or null.
  const std::byte* shared_block_of(const void* address) const;
  HeapOffset take_range(std::size_t bytes);
  void free_range(HeapOffset offset, std::size_t bytes);

  Descriptor file_ = make_memory_file("idist-tensors");
  mutable std::mutex mutex_;
  std::map<const std::byte*, Block> blocks_;
  std::map<HeapOffset, std::size_t> gaps_;  // free ranges of the file: offset and bytes
  std::size_t size_ = 0;
};

// Another process's heap. Safe from any thread.
class PeerHeap {
 public:
  // Groups that have a member in common share one of these, and so one descriptor.
  static std::shared_ptr<PeerHeap> open(Descriptor file);
  explicit PeerHeap(Descriptor file) : file_(std::move(file)) {}

  // The address stays valid for as long as this object.
  std::byte* at(HeapOffset offset, std::size_t bytes);

 private:
  Descriptor file_;
  std::mutex mutex_;
  std::vector<Mapping> views_;  // All from the start of the heap, each at least twice as long as the one before.
};

}  // namespace idist::detail::shm
