// The memory through which the members of a group on one node move in steps. In each step every member writes its
// messages, posts, and waits for the posts of all the others. It may read their messages until its next step.
//
// Each pair of members has two cells, which they swap at every step: one writes to the other where it has just read.
// That memory is in its own cache by then, so each cache line that crosses between cores carries data.
//
// For a notice to all, and for its posts, a member has two places that it uses in turn. Two are enough: whoever has
// finished step s knows that all have posted s, so that none still reads what belongs to s - 1.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <string>
#include <vector>

#include "runtime/backends/cpu/shm/heap.hpp"

namespace idist::detail::shm {

class WaitObserver {
 public:
  // The member has posted. What it does now delays nobody, and is mostly over before the others' posts arrive.
  virtual void sees_post() = 0;
  // A wait has become a long one.
  virtual void sees_wait() = 0;

 protected:
  ~WaitObserver() = default;
};

struct WaitPolicy {
  std::chrono::milliseconds timeout{};
  WaitObserver* observer = nullptr;
};

class ShmSegment {
 public:
  static constexpr std::size_t max_members = 1024;
  static constexpr std::size_t line_bytes = 64;
  static constexpr std::size_t notice_bytes = 64 << 10;

  // Room for the segment of that many members.
  static Descriptor make_file(int members);
  // `ranks` name the members in messages. A member counts as alive until it destroys this, or ends.
  ShmSegment(Descriptor file, std::vector<int> ranks, int own);
  // Called once, when every member has its ShmSegment.
  void choose_pace();

  int size() const { return size_; }
  int own() const { return own_; }
  std::size_t cell_bytes() const { return cell_bytes_; }

  // Where to write for the next step, and where to read after the last one.
  std::byte* cell_with(int member) const { return cell(own_, member, step_ + 1); }
  // A short notice travels in the cache line of its post, so writer and readers must name the same length.
  std::byte* own_notice(std::size_t bytes) const { return notice(own_, step_ + 1, bytes); }
  const std::byte* notice_of(int member, std::size_t bytes) const { return notice(member, step_, bytes); }
  HeapRegion place_told_by(int member) const;

  // Returns whether all gave the same signature. Throws std::runtime_error if one has died, given up, or is too late.
  // A step tells a place, or has a short notice.
  bool step(std::uint64_t signature, HeapRegion place, const WaitPolicy& wait_policy);
  // Fails every member's present or next step. Safe from any thread; the first reason stays.
  void give_up(const std::string& reason);

 private:
  struct Commons;
  // Two share a cache line, so that between two members one transfer of it does for both.
  struct alignas(line_bytes / 2) Post {
    std::atomic<std::uint32_t> step;  // Stored last, with release order, for the rest and the messages.
    bool tells_place;
    std::uint64_t signature;
    std::array<std::byte, 16> words;
  };

  Post& post(int member, std::uint32_t step) const { return posts_[step % 2 * (max_members + 64) + member]; }
  std::byte* cell(std::size_t from, std::size_t to, std::uint32_t step) const {
    return cells_ + (step % 2 == 0 ? from * size_ + to : to * size_ + from) * cell_bytes_;
  }
  std::byte* notice(int member, std::uint32_t step, std::size_t bytes) const {
    if (bytes <= sizeof(Post::words)) return post(member, step).words.data();
    if (size_ == 2) return cell(member, 1 - member, step);
    return notices_ + (2 * member + step % 2) * notice_bytes;
  }
  bool has_posted(int member) const { return post(member, step_).step.load(std::memory_order_acquire) == step_; }
  // Moves `awaited` past the members that have posted, and returns whether that is all of them.
  bool have_all_posted(int& awaited) const;
  void wait(int awaited, const WaitPolicy& wait_policy);
  void sleep(int awaited, const WaitPolicy& wait_policy);
  void require_hope(bool is_overdue, const WaitPolicy& wait_policy) const;
  bool has_failed() const;
  void wake_sleepers();

  Descriptor file_;
  std::vector<int> ranks_;
  int size_;
  int own_;
  std::size_t cell_bytes_;
  Mapping mapping_;
  Commons* commons_;
  Post* posts_;
  std::byte* notices_;
  std::byte* cells_;
  std::uint32_t step_ = 0;
  bool may_spin_ = false;
};

}  // namespace idist::detail::shm
