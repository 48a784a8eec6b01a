// The memory through which the members of a group on one node move in steps. In each step every member writes its
// messages, posts the step's number, and waits for the posts of all the others. It may read their messages until its
// next step.
//
// Each pair of members has two cells, which they swap at every step: one writes to the other where it has just read.
// That memory is in its own cache by then, so each cache line that crosses between cores carries data.
//
// A member also has two outboxes, for a message to all, and two posts, and uses them in turn. Two are enough: whoever
// has finished step s knows that all have posted s, so that none still reads what belongs to s - 1.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <string>
#include <vector>

#include "runtime/backends/cpu/shm/heap.hpp"
#include "runtime/backends/waiting.hpp"

namespace idist::detail::shm {

class ShmSegment {
 public:
  static constexpr std::size_t max_members = 1024;
  static constexpr std::size_t line_bytes = 64;
  static constexpr std::size_t outbox_bytes = 64 << 10;

  // Room for the segment of that many members.
  static Descriptor make_file(int members);
  // `ranks` name the members in messages. A member counts as alive until it destroys this, or ends.
  ShmSegment(Descriptor file, std::vector<int> ranks, int own);
  // Called once, when every member has its ShmSegment.
  void decide_on_spinning();

  bool may_spin() const { return may_spin_; }
  int rank_of(int member) const { return ranks_[member]; }
  int size() const { return size_; }
  int own() const { return own_; }
  std::size_t cell_bytes() const { return cell_bytes_; }

  // Where to write for the next step, and where to read after the last one.
  std::byte* cell_with(int member) const { return cell(own_, member, step_ + 1); }
  // A short message travels in the cache line of its post, so writer and readers must name the same length.
  std::byte* own_outbox(std::size_t bytes) const { return outbox(own_, step_ + 1, bytes); }
  const std::byte* outbox_of(int member, std::size_t bytes) const { return outbox(member, step_, bytes); }
  HeapOffset offset_posted_by(int member) const;

  // Returns whether all gave the same signature. Throws std::runtime_error if one has died, given up, or is too late.
  // `offset` tells the others where a tensor lies in this member's heap. It takes the room of a short message.
  bool step(std::uint64_t signature, HeapOffset offset, const WaitPolicy& wait_policy);
  // Fails every member's present or next step. Safe from any thread; the first reason stays.
  void give_up(const std::string& reason);

 private:
  struct Control;
  // Two share a cache line, so that between two members one transfer of it does for both.
  struct alignas(line_bytes / 2) Post {
    // Released in step() and acquired in has_posted(), which orders the other fields and the step's messages.
    std::atomic<std::uint32_t> step;
    bool has_offset;
    std::uint64_t signature;
    std::array<std::byte, 16> words;
  };

  Post& post(int member, std::uint32_t step) const { return posts_[step % 2 * (max_members + 64) + member]; }
  std::byte* cell(std::size_t from, std::size_t to, std::uint32_t step) const {
    return cells_ + (step % 2 == 0 ? from * size_ + to : to * size_ + from) * cell_bytes_;
  }
  std::byte* outbox(int member, std::uint32_t step, std::size_t bytes) const {
    if (bytes <= sizeof(Post::words)) return post(member, step).words.data();
    if (size_ == 2) return cell(member, 1 - member, step);
    return outboxes_ + (2 * member + step % 2) * outbox_bytes;
  }
  bool has_posted(int member) const { return post(member, step_).step.load(std::memory_order_acquire) == step_; }
  // Moves `awaited` past the members that have posted, and returns whether that is all of them.
  bool have_all_posted(int& awaited) const;
  void wait(int awaited, const WaitPolicy& wait_policy);
  void sleep(int awaited, const WaitPolicy& wait_policy);
  void throw_if_lost_or_late(bool is_overdue, const WaitPolicy& wait_policy) const;
  // Null until a member gives up.
  const char* failure() const;
  void wake_sleepers();

  Descriptor file_;
  std::vector<int> ranks_;
  int size_;
  int own_;
  std::size_t cell_bytes_;
  Mapping mapping_;
  Control* control_;
  Post* posts_;
  std::byte* outboxes_;
  std::byte* cells_;
  std::uint32_t step_ = 0;
  bool may_spin_ = false;
};

}  // namespace idist::detail::shm
