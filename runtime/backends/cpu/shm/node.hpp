// Collectives among the members of a group that share a node, on plain memory. Members are numbered within the node.
// Each call returns false on all of them, having written nothing, if their signatures differ.
#pragma once

#include <memory>
#include <vector>

#include "runtime/backends/cpu/shm/kernels.hpp"
#include "runtime/backends/cpu/shm/segment.hpp"

namespace idist::detail::shm {

struct Arithmetic {
  Kernel kernel;
  int divisor;
};

// What all steps of one collective have in common.
struct Errand {
  std::uint64_t signature;
  Patience patience;
};

class Node {
 public:
  // `heaps` has an entry for each member; this one's own is null.
  Node(Board board, std::vector<std::shared_ptr<PeerHeap>> heaps);

  Board& board() { return board_; }
  int size() const { return board_.size(); }
  int own() const { return board_.own(); }

  bool barrier(const Errand& errand) { return step(errand); }
  // `output` is `input`, other memory, or null for a member that does not want the result.
  bool all_reduce(const Errand& errand, const std::byte* input, std::byte* output, std::size_t bytes, Arithmetic how);
  // `bytes` is the size of one member's share.
  bool reduce_scatter(const Errand& errand, const std::byte* input, std::byte* output, std::size_t bytes,
                      Arithmetic how);
  bool all_gather(const Errand& errand, const std::byte* input, std::byte* output, std::size_t bytes);
  bool broadcast(const Errand& errand, std::byte* data, std::size_t bytes, int root);

 private:
  // What a member offers: `count` rows of `bytes` each. Every member reads the only one, or that of its own number.
  struct Rows {
    const std::byte* data;
    std::size_t bytes;
    int count;
    Place place;              // Where the others may read them, if they need not be copied.
    bool is_one_way = false;  // No reader writes back where it has read.
  };

  bool step(const Errand& errand, Place place = nowhere) {
    return board_.step(errand.signature, place, errand.patience);
  }
  Place place_of(const std::byte* data, std::size_t bytes) const;
  int locate_shared(std::size_t bytes);

  template <class Take>
  bool stream(const Errand& errand, Rows rows, const Take& take);
  bool reduce_everywhere(const Errand& errand, const std::byte* input, std::byte* output, std::size_t bytes,
                         Arithmetic how);
  bool reduce_by_slices(const Errand& errand, const std::byte* input, std::byte* output, std::size_t bytes,
                        Arithmetic how, Place place);
  bool reduce_in_heaps(const Errand& errand, std::byte* data, std::size_t bytes, Arithmetic how);

  Board board_;
  Heap& heap_;
  std::vector<std::shared_ptr<PeerHeap>> heaps_;
  // One entry for each member. They are kept only so that a call allocates nothing.
  std::vector<std::byte*> shared_;
  std::vector<const std::byte*> sources_;
};

}  // namespace idist::detail::shm
