// The members of a group on one node, all in this process, for threads to play.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdint>
#include <numeric>

#include "runtime/backends/cpu/shm/node.hpp"

namespace idist::detail::shm {

inline std::vector<std::unique_ptr<Node>> make_members(int count) {
  const Descriptor file = ShmSegment::make_file(count);
  // A process does not see its own record locks, by which members show that they live. It does see this kind.
  struct flock all_alive{.l_type = F_RDLCK};
  if (::fcntl(file.get(), F_OFD_SETLK, &all_alive) != 0) throw_errno("fcntl(F_OFD_SETLK)");
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::vector<std::unique_ptr<Node>> members;
  members.reserve(count);
  for (const int rank : ranks) {
    const auto heap = std::make_shared<PeerHeap>(Descriptor(::dup(Heap::of_this_process().file().get())));
    members.push_back(
        std::make_unique<Node>(ShmSegment(Descriptor(::dup(file.get())), ranks, rank), std::vector(count, heap)));
  }
  for (const auto& member : members) member->segment().decide_on_spinning();
  return members;
}

// A Kernel for 64-bit integers.
inline void add_words(std::span<const std::byte* const> inputs, std::span<std::byte* const> outputs, std::size_t bytes,
                      int /*divisor*/) {
  for (std::size_t offset = 0; offset < bytes; offset += sizeof(std::int64_t)) {
    std::int64_t sum = 0;
    for (const std::byte* input : inputs) sum += *reinterpret_cast<const std::int64_t*>(input + offset);
    for (std::byte* output : outputs) *reinterpret_cast<std::int64_t*>(output + offset) = sum;
  }
}

}  // namespace idist::detail::shm
