// Each direction is a ring of slots in shared memory. A slot's number lies in the cache line of its first bytes, so a
// short message crosses between cores in one transfer. The Unix socket wakes an end that sleeps, and tells it when the
// other has gone.
#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>

#include "runtime/backends/cpu/mesh/link.hpp"
#include "runtime/backends/cpu/shm/memory.hpp"

namespace idist::detail::shm {
namespace {

struct alignas(64) RingSlot {
  // Counts from 1. Released by the writer and acquired by the reader, which orders the rest of the slot.
  std::atomic<std::uint32_t> number;
  std::uint32_t bytes;
  std::array<std::byte, (8 << 10) - 8> data;
};

// What one end writes, beside the slots that it sends.
struct RingEnd {
  // How many slots it has emptied. Released by it and acquired by the writer, who may then fill them again.
  alignas(128) std::atomic<std::uint32_t> emptied;
  // It orders no data: see the fences in prepare_to_sleep() and wake_peer().
  alignas(128) std::atomic<bool> is_asleep;
};

// Fewer on a crowded node, whose rings grow with the square of its members.
std::uint32_t slots_for(int members) { return std::clamp(std::bit_floor(256U / members), 2U, 32U); }

std::size_t ring_bytes_for(int members) { return 2 * (sizeof(RingEnd) + slots_for(members) * sizeof(RingSlot)); }

class RingLink final : public Link {
 public:
  RingLink(Socket socket, const Descriptor& memory, int members, int side)
      : socket_(std::move(socket)), mapping_(map(memory, 0, ring_bytes_for(members))), slots_(slots_for(members)) {
    auto* ends = reinterpret_cast<RingEnd*>(mapping_.get());
    auto* slots = reinterpret_cast<RingSlot*>(ends + 2);
    own_ = ends + side;
    peer_ = ends + (1 - side);
    outgoing_ = slots + std::size_t{slots_} * side;
    incoming_ = slots + std::size_t{slots_} * (1 - side);
  }

  std::size_t write(std::span<const iovec> parts) override {
    if (is_peer_gone_) throw LinkClosed();
    std::size_t moved = 0;
    // At most one lap, so that the caller gets to its other links.
    for (std::size_t taken = 0, lap = 0; !parts.empty() && lap < slots_ && has_room(); ++lap) {
      RingSlot& slot = outgoing_[filled_ & (slots_ - 1)];
      std::size_t bytes = 0;
      while (!parts.empty() && bytes < slot.data.size()) {
        const std::size_t length = std::min(parts.front().iov_len - taken, slot.data.size() - bytes);
        std::copy_n(static_cast<const std::byte*>(parts.front().iov_base) + taken, length, slot.data.data() + bytes);
        bytes += length;
        advance(parts, taken, length);
      }
      if (bytes == 0) break;
      slot.bytes = bytes;
      slot.number.store(++filled_, std::memory_order_release);
      moved += bytes;
    }
    if (moved > 0) wake_peer();
    return moved;
  }

  std::size_t read(std::span<const iovec> parts) override {
    const std::uint32_t before = emptied_;
    std::size_t moved = 0;
    for (std::size_t taken = 0; !parts.empty() && emptied_ - before < slots_ && has_data();) {
      const RingSlot& slot = incoming_[emptied_ & (slots_ - 1)];
      const std::size_t length = std::min(parts.front().iov_len - taken, slot.bytes - offset_);
      std::copy_n(slot.data.data() + offset_, length, static_cast<std::byte*>(parts.front().iov_base) + taken);
      moved += length;
      advance(parts, taken, length);
      offset_ += length;
      if (offset_ < slot.bytes) continue;
      offset_ = 0;
      own_->emptied.store(++emptied_, std::memory_order_release);
    }
    if (emptied_ != before) wake_peer();
    if (moved == 0 && is_peer_gone_) throw LinkClosed();
    return moved;
  }

  std::optional<pollfd> prepare_to_sleep(Direction direction) override {
    own_->is_asleep.store(true, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (is_peer_gone_ || (direction == In ? has_data() : has_room())) return std::nullopt;
    return pollfd{.fd = socket_.get(), .events = POLLIN};
  }

  void on_woken() override {
    std::array<char, 64> rings{};
    const ssize_t result = ::recv(socket_.get(), rings.data(), rings.size(), 0);
    is_peer_gone_ |= result == 0 || (result < 0 && errno == ECONNRESET);
  }

 private:
  // `taken` is how much of the first part has been moved.
  static void advance(std::span<const iovec>& parts, std::size_t& taken, std::size_t bytes) {
    taken += bytes;
    if (taken < parts.front().iov_len) return;
    parts = parts.subspan(1);
    taken = 0;
  }

  bool has_room() {
    if (filled_ - emptied_by_peer_ == slots_) emptied_by_peer_ = peer_->emptied.load(std::memory_order_acquire);
    return filled_ - emptied_by_peer_ < slots_;
  }

  bool has_data() const {
    return incoming_[emptied_ & (slots_ - 1)].number.load(std::memory_order_acquire) == emptied_ + 1;
  }

  // Either the peer sees what this end has just done before it sleeps, or this end sees that it sleeps.
  void wake_peer() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (peer_->is_asleep.load(std::memory_order_relaxed) && peer_->is_asleep.exchange(false)) {
      ::send(socket_.get(), "", 1, MSG_NOSIGNAL);
    }
  }

  Socket socket_;
  Mapping mapping_;
  std::uint32_t slots_;  // a power of two
  RingEnd* own_;
  RingEnd* peer_;
  RingSlot* outgoing_;
  RingSlot* incoming_;
  std::uint32_t filled_ = 0;
  std::uint32_t emptied_ = 0;
  std::uint32_t emptied_by_peer_ = 0;  // as last seen
  std::size_t offset_ = 0;             // in the slot that is being read
  bool is_peer_gone_ = false;
};

}  // namespace

Descriptor make_ring_memory(int members) {
  Descriptor memory = make_memory_file("idist-link");
  grow(memory, ring_bytes_for(members));
  return memory;
}

std::unique_ptr<Link> make_ring_link(Socket socket, const Descriptor& memory, int members, bool has_made_it) {
  return std::make_unique<RingLink>(std::move(socket), memory, members, has_made_it ? 0 : 1);
}

}  // namespace idist::detail::shm
