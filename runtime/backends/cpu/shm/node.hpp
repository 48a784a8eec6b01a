// Collectives among the members of a group that share a node, on plain memory. Members are numbered within the node.
// Each call returns false on all of them, having written nothing, if their signatures differ.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "runtime/backends/cpu/shm/segment.hpp"
#include "runtime/backends/share.hpp"

namespace idist::detail::shm {

// A reduction on bytes, with no dtype and so without LibTorch.
// Writes the result to every output. An output may be one of the inputs. Nothing needs to be aligned.
using Kernel = void (*)(std::span<const std::byte* const> inputs, std::span<std::byte* const> outputs,
                        std::size_t bytes, int divisor);

struct Arithmetic {
  Kernel kernel;
  int divisor;
};

// What all steps of one collective have in common.
struct OpContext {
  std::uint64_t signature;
  WaitPolicy wait_policy;
};

// If not, a member's result would overwrite input that is still being read.
inline bool is_apart_or_in_place(const std::byte* whole, const std::byte* share, std::size_t bytes, int members,
                                 int own) {
  const std::less_equal<> is_before;
  return share == whole + own * bytes || is_before(share + bytes, whole) || is_before(whole + members * bytes, share);
}

class Node {
 public:
  // `heaps` has an entry for each member; this one's own is null.
  Node(ShmSegment segment, std::vector<std::shared_ptr<PeerHeap>> heaps);

  ShmSegment& segment() { return segment_; }
  int size() const { return segment_.size(); }
  int own() const { return segment_.own(); }

  bool barrier(const OpContext& context) { return step(context); }
  // `output` is `input`, other memory, or null for a member that does not want the result.
  bool all_reduce(const OpContext& context, const std::byte* input, std::byte* output, std::size_t bytes,
                  Arithmetic how);
  // `bytes` is the size of one member's share.
  bool reduce_scatter(const OpContext& context, const std::byte* input, std::byte* output, std::size_t bytes,
                      Arithmetic how);
  bool all_gather(const OpContext& context, const std::byte* input, std::byte* output, std::size_t bytes);
  bool broadcast(const OpContext& context, std::byte* data, std::size_t bytes, int root);
  // Both have an entry for each member. Throws if a share has another size than its sender gave it.
  bool exchange(const OpContext& context, std::span<const Share> outgoing, std::span<const Share> incoming);

 private:
  // What a member offers: `count` rows of `bytes` each. Every member reads the only one, or that of its own number.
  struct Rows {
    const std::byte* data;
    std::size_t bytes;
    int count;
    HeapOffset offset;        // Where the others may read them, if they need not be copied.
    bool is_one_way = false;  // No reader writes back where it has read.
  };

  bool step(const OpContext& context, HeapOffset offset = not_in_heap) {
    return segment_.step(context.signature, offset, context.wait_policy);
  }
  HeapOffset offset_of(const std::byte* data, std::size_t bytes) const;
  int locate_shared(std::size_t bytes);

  template <class Take>
  bool stream(const OpContext& context, Rows rows, const Take& take);
  bool reduce_everywhere(const OpContext& context, const std::byte* input, std::byte* output, std::size_t bytes,
                         Arithmetic how);
  bool reduce_by_slices(const OpContext& context, const std::byte* input, std::byte* output, std::size_t bytes,
                        Arithmetic how, HeapOffset offset);
  bool reduce_in_heaps(const OpContext& context, std::byte* data, std::size_t bytes, Arithmetic how);

  ShmSegment segment_;
  Heap& heap_;
  std::vector<std::shared_ptr<PeerHeap>> heaps_;
  // One entry for each member. They are kept only so that a call allocates nothing.
  std::vector<std::byte*> shared_;
  std::vector<const std::byte*> sources_;
};

}  // namespace idist::detail::shm
