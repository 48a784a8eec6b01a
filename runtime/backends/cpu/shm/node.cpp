#include "runtime/backends/cpu/shm/node.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "runtime/backends/cpu/shm/failures.hpp"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace idist::detail::shm {
namespace {

// Up to here, what all members read together costs less than a second step.
constexpr std::size_t small_bytes = 8 << 10;
// Several pieces let a reader start while the writer is still copying.
constexpr std::size_t pieces_wanted = 4;
constexpr std::size_t least_piece_bytes = 8 << 10;
// Below this, a detour through main memory costs more within a die than it saves between dies.
constexpr std::size_t least_bytes_past_cache = 32 << 10;

// A part of `bytes`, cut short at its end.
struct Extent {
  Extent(std::size_t first, std::size_t length, std::size_t bytes)
      : offset(std::min(first, bytes)), size(std::min(length, bytes - offset)) {}

  std::size_t offset;
  std::size_t size;
};

void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes > 0 && to != from) std::memcpy(to, from, bytes);
}

// For memory that others have read and not written since. To write there, a core must take each line back from them,
// which between the dies of an AMD processor takes 8 times as long as going past the caches. `to` starts a line.
void copy_one_way(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t done = 0;
#if defined(__x86_64__)
  if (__builtin_cpu_is("amd")) {
    for (; done + sizeof(__m128i) <= bytes; done += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                       _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from + done)));
    }
    _mm_sfence();  // The post's release order does not cover these stores.
  }
#endif
  copy_bytes(to + done, from + done, bytes - done);
}

// The processor's own prefetching gets up to speed only after a message of this size has ended.
void prefetch_if_small(const std::byte* message, std::size_t bytes) {
  for (std::size_t offset = 0; bytes <= small_bytes && offset < bytes; offset += ShmSegment::line_bytes) {
    __builtin_prefetch(message + offset);
  }
}

std::size_t share_of(std::size_t bytes, std::size_t shares) {
  return round_up((bytes + shares - 1) / shares, ShmSegment::line_bytes);
}

}  // namespace

Node::Node(ShmSegment segment, std::vector<std::shared_ptr<PeerHeap>> heaps)
    : segment_(std::move(segment)),
      heap_(Heap::of_this_process()),
      heaps_(std::move(heaps)),
      shared_(heaps_.size()),
      sources_(heaps_.size()) {}

// To let the others read a tensor in the heap costs one more step at the end. For a small one, a copy is faster.
HeapOffset Node::offset_of(const std::byte* data, std::size_t bytes) const {
  return data && bytes * size() > small_bytes ? heap_.offset_of(data) : not_in_heap;
}

// Finds the tensors that the other members named in the last step, and returns how many did.
int Node::locate_shared(std::size_t bytes) {
  int found = 0;
  for (int member = 0; member < size(); ++member) {
    const HeapOffset offset = member == own() ? not_in_heap : segment_.offset_posted_by(member);
    shared_[member] = offset == not_in_heap ? nullptr : heaps_[member]->at(offset, bytes);
    found += offset == not_in_heap ? 0 : 1;
  }
  return found;
}

// Calls `take` for each piece of this member's row, with sources_ at that piece of every member that has data.
template <class Take>
bool Node::stream(const OpContext& context, Rows rows, const Take& take) {
  const HeapOffset offset = rows.offset;
  const std::size_t piece = std::min({rows.bytes, rows.count == 1 ? ShmSegment::outbox_bytes : segment_.cell_bytes(),
                                      std::max(least_piece_bytes, share_of(rows.bytes, pieces_wanted))});
  const std::size_t row = rows.count == 1 ? 0 : own();
  const auto copy = rows.is_one_way && rows.bytes >= least_bytes_past_cache ? copy_one_way : copy_bytes;
  bool any_is_shared = offset != not_in_heap;
  std::size_t done = 0;
  do {
    const Extent part(done, piece, rows.bytes);
    for (int other = 0; rows.data && offset == not_in_heap && other < rows.count; ++other) {
      if (rows.count > 1 && other == own()) continue;
      std::byte* message = rows.count == 1 ? segment_.own_outbox(piece) : segment_.cell_with(other);
      copy(message, rows.data + other * rows.bytes + done, part.size);
    }
    if (!step(context, offset)) return false;
    if (done == 0) any_is_shared |= locate_shared(rows.bytes * rows.count) > 0;
    for (int member = 0; member < size(); ++member) {
      const std::byte* whole = member == own() ? rows.data : shared_[member];
      sources_[member] = whole             ? whole + row * rows.bytes + done
                         : rows.count == 1 ? segment_.outbox_of(member, piece)
                                           : segment_.cell_with(member);
    }
    take(part);
    done += piece;
  } while (done < rows.bytes);
  return !any_is_shared || step(context);
}

bool Node::broadcast(const OpContext& context, std::byte* data, std::size_t bytes, int root) {
  const std::byte* offered = own() == root ? data : nullptr;
  return stream(context, {offered, bytes, 1, offset_of(offered, bytes), /*is_one_way=*/true}, [&](Extent part) {
    if (own() == root) return;
    prefetch_if_small(sources_[root], part.size);
    copy_bytes(data + part.offset, sources_[root], part.size);
  });
}

bool Node::all_gather(const OpContext& context, const std::byte* input, std::byte* output, std::size_t bytes) {
  const bool is_kept = is_apart_or_in_place(output, input, bytes, size(), own());
  const Rows rows{input, bytes, 1, is_kept ? offset_of(input, bytes) : not_in_heap, /*is_one_way=*/size() > 2};
  return stream(context, rows, [&](Extent part) {
    for (int turn = 0; turn < size(); ++turn) {
      const int member = (own() + turn) % size();
      copy_bytes(output + member * bytes + part.offset, sources_[member], part.size);
    }
  });
}

bool Node::reduce_scatter(const OpContext& context, const std::byte* input, std::byte* output, std::size_t bytes,
                          Arithmetic how) {
  const bool is_kept = is_apart_or_in_place(input, output, bytes, size(), own());
  return stream(context, {input, bytes, size(), is_kept ? offset_of(input, bytes) : not_in_heap},
                [&](Extent part) { how.kernel(sources_, std::array{output + part.offset}, part.size, how.divisor); });
}

// Every member takes as many steps as the longest share of all needs, which the first step tells them.
bool Node::exchange(const OpContext& context, std::span<const Share> outgoing, std::span<const Share> incoming) {
  struct Sizes {
    std::size_t share;
    std::size_t longest;
  };
  const auto range_of = [](const Share& share) { return share.value_or(std::span<std::byte>()); };
  std::size_t longest = 0;
  for (const Share& share : outgoing) longest = std::max(longest, range_of(share).size());
  std::size_t done = 0;
  // The sizes lie before the first piece.
  for (std::size_t skipped = sizeof(Sizes); done == 0 || done < longest; skipped = 0) {
    const std::size_t piece = segment_.cell_bytes() - (done == 0 ? ShmSegment::line_bytes : 0);
    for (int member = 0; member < size(); ++member) {
      if (member == own()) continue;
      const std::span share = range_of(outgoing[member]);
      const Extent part(done, piece, share.size());
      const Sizes sizes{share.size(), longest};
      if (done == 0) std::memcpy(segment_.cell_with(member), &sizes, sizeof sizes);
      copy_bytes(segment_.cell_with(member) + skipped, share.data() + part.offset, part.size);
    }
    if (!step(context)) return false;
    for (int member = 0; done == 0 && member < size(); ++member) {
      if (member == own()) continue;
      const std::size_t expected = range_of(incoming[member]).size();
      prefetch_if_small(segment_.cell_with(member), skipped + expected);
      Sizes sizes{};
      std::memcpy(&sizes, segment_.cell_with(member), sizeof sizes);
      if (sizes.share != expected)
        throw wrong_size(segment_.rank_of(member), sizes.share, segment_.rank_of(own()), expected);
      longest = std::max(longest, sizes.longest);
    }
    for (int member = 0; member < size(); ++member) {
      const std::span share = range_of(incoming[member]);
      const Extent part(done, piece, share.size());
      copy_bytes(
          share.data() + part.offset,
          member == own() ? range_of(outgoing[member]).data() + part.offset : segment_.cell_with(member) + skipped,
          part.size);
    }
    done += piece;
  }
  return true;
}

bool Node::all_reduce(const OpContext& context, const std::byte* input, std::byte* output, std::size_t bytes,
                      Arithmetic how) {
  if (bytes * size() <= small_bytes) return reduce_everywhere(context, input, output, bytes, how);
  try {
    return reduce_by_slices(context, input, output, bytes, how,
                            input == output ? offset_of(input, bytes) : not_in_heap);
  } catch (...) {
    // A member that was paused may still go on with reduce_in_heaps(), and no check on its side could prevent that.
    if (input == output) heap_.quarantine(output);
    throw;
  }
}

bool Node::reduce_everywhere(const OpContext& context, const std::byte* input, std::byte* output, std::size_t bytes,
                             Arithmetic how) {
  copy_bytes(segment_.own_outbox(bytes), input, bytes);
  if (!step(context)) return false;
  for (int member = 0; member < size(); ++member) {
    sources_[member] = member == own() ? input : segment_.outbox_of(member, bytes);
    if (member != own()) prefetch_if_small(sources_[member], bytes);
  }
  if (output) how.kernel(sources_, std::array{output}, bytes, how.divisor);
  return true;
}

// The tensor is cut into chunks, and each chunk into a slice for each member, who gets the others' parts of it in one
// step and returns the result in the next.
bool Node::reduce_by_slices(const OpContext& context, const std::byte* input, std::byte* output, std::size_t bytes,
                            Arithmetic how, HeapOffset offset) {
  const std::size_t piece = std::min(segment_.cell_bytes(), share_of(bytes, size()));
  for (std::size_t start = 0; start < bytes; start += piece * size()) {
    const auto slice = [&](int member) { return Extent(start + member * piece, piece, bytes); };
    for (int member = 0; offset == not_in_heap && member < size(); ++member) {
      if (member != own()) copy_bytes(segment_.cell_with(member), input + slice(member).offset, slice(member).size);
    }
    if (!step(context, offset)) return false;
    const int shared = start == 0 ? locate_shared(bytes) + (offset == not_in_heap ? 0 : 1) : 0;
    if (shared == size()) return reduce_in_heaps(context, output, bytes, how);
    // Those that are shared have sent nothing, in the hope that all are.
    if (shared > 0) return reduce_by_slices(context, input, output, bytes, how, not_in_heap);

    const Extent part = slice(own());
    for (int member = 0; member < size(); ++member) sources_[member] = shared_[member] = segment_.cell_with(member);
    sources_[own()] = input + part.offset;
    if (output) shared_[own()] = output + part.offset;
    how.kernel(sources_, shared_, part.size, how.divisor);
    step(context);
    for (int member = 0; output && member < size(); ++member) {
      if (member != own()) copy_bytes(output + slice(member).offset, segment_.cell_with(member), slice(member).size);
    }
  }
  return true;
}

// With every tensor in a heap, nothing is copied: each member reduces its slice of them all, into them all.
bool Node::reduce_in_heaps(const OpContext& context, std::byte* data, std::size_t bytes, Arithmetic how) {
  const std::size_t share = share_of(bytes, size());
  const Extent part(own() * share, share, bytes);
  shared_[own()] = data;
  for (int member = 0; member < size(); ++member) sources_[member] = shared_[member] += part.offset;
  how.kernel(sources_, shared_, part.size, how.divisor);
  step(context);
  // If it was quarantined meanwhile, the others' slices have not arrived.
  if (heap_.offset_of(data) == not_in_heap)
    throw std::runtime_error("another group's call on the same storage has failed");
  return true;
}

}  // namespace idist::detail::shm
