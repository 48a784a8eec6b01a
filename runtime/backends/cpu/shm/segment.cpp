#include "runtime/backends/cpu/shm/segment.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <cstring>
#include <mutex>
#include <stdexcept>

#include "runtime/backends/cpu/shm/backoff.hpp"
#include "runtime/backends/cpu/shm/failures.hpp"
#include "runtime/backends/cpu/shm/processors.hpp"

namespace idist::detail::shm {

// The file is zeros at first, which is the starting state of all that is in it.
struct ShmSegment::Control {
  // Odd while somebody sleeps on it, or is about to. It orders no data: see the fences in step() and sleep().
  std::atomic<std::uint32_t> futex;
  // 1 + the first member that gave up, or 0. Released in give_up() and acquired in failure(), for that one's reason.
  std::atomic<std::uint32_t> failed_by;
  std::array<std::array<char, 500>, max_members> reasons;
  std::array<Processors, max_members> processors;
  alignas(4096) std::array<Post, 2 * (max_members + 64)> posts;
};

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Between two looks for dead members, a sleeper waits a 64th of the time that it has slept, within these bounds.
constexpr Clock::duration least_check_interval = 200us;
constexpr Clock::duration most_check_interval = 20ms;

// Long enough to make a step's cost small, and all of a member's together short enough to stay in its cache.
std::size_t cell_bytes_for(int members) {
  return std::min(ShmSegment::outbox_bytes, std::bit_floor((512UL << 10) / members));
}

std::size_t message_bytes_for(int members) {
  return members * (2 * ShmSegment::outbox_bytes + members * cell_bytes_for(members));
}

// Each member locks one byte of the file. The kernel drops the lock when the process ends; a forked child, which
// would keep a socket or a pipe open, does not inherit it; and it needs no pid, which containers do not share.
struct flock life_of(int member, short type) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = member, .l_len = 1};
}

bool is_gone(const Descriptor& file, int member) {
  struct flock lock = life_of(member, F_WRLCK);
  return ::fcntl(file.get(), F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

}  // namespace

Descriptor ShmSegment::make_file(int members) {
  Descriptor file = make_memory_file("idist-group");
  grow(file, sizeof(Control) + message_bytes_for(members));
  return file;
}

ShmSegment::ShmSegment(Descriptor file, std::vector<int> ranks, int own)
    : file_(std::move(file)),
      ranks_(std::move(ranks)),
      size_(static_cast<int>(ranks_.size())),
      own_(own),
      cell_bytes_(cell_bytes_for(size_)),
      mapping_(map(file_, 0, sizeof(Control) + message_bytes_for(size_))),
      control_(reinterpret_cast<Control*>(mapping_.get())),
      posts_(control_->posts.data()),
      outboxes_(mapping_.get() + sizeof(Control)),
      cells_(outboxes_ + 2 * outbox_bytes * size_) {
  control_->processors.at(own_) = Processors::of_this_process();
  if (struct flock lock = life_of(own_, F_RDLCK); ::fcntl(file_.get(), F_SETLK, &lock) != 0)
    throw_errno("fcntl(F_SETLK)");
}

void ShmSegment::decide_on_spinning() { may_spin_ = has_a_core_each(std::span(control_->processors).first(size_)); }

bool ShmSegment::step(std::uint64_t signature, HeapOffset offset, const WaitPolicy& wait_policy) {
  // As in a seqlock, this check validates what was read from peers' heaps since the last step: a member gives up
  // before it frees its tensor. The fence keeps those reads before the check, and pairs with the one in give_up().
  std::atomic_thread_fence(std::memory_order_acquire);
  if (const char* reason = failure()) throw std::runtime_error(reason);
  Post& own = post(own_, ++step_);
  own.signature = signature;
  own.has_offset = offset != not_in_heap;
  if (own.has_offset) std::memcpy(own.words.data(), &offset, sizeof offset);
  own.step.store(step_, std::memory_order_release);
  if (wait_policy.observer) wait_policy.observer->on_posted();
  if (int awaited = 0; !have_all_posted(awaited)) wait(awaited, wait_policy);
  // Pairs with the fence in sleep(): either the sleeper sees this member's post, or this member sees the futex odd.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (control_->futex.load(std::memory_order_relaxed) % 2 != 0) wake_sleepers();
  bool all_agree = true;
  for (int member = 0; member < size_; ++member) all_agree &= post(member, step_).signature == signature;
  return all_agree;
}

HeapOffset ShmSegment::offset_posted_by(int member) const {
  HeapOffset offset = not_in_heap;
  if (const Post& told = post(member, step_); told.has_offset) std::memcpy(&offset, told.words.data(), sizeof offset);
  return offset;
}

bool ShmSegment::have_all_posted(int& awaited) const {
  while (awaited < size_ && (awaited == own_ || has_posted(awaited))) ++awaited;
  return awaited == size_;
}

void ShmSegment::wait(int awaited, const WaitPolicy& wait_policy) {
  for (Backoff backoff(may_spin_, /*uses_sockets=*/false); backoff.pause();) {
    if (have_all_posted(awaited)) return;
  }
  sleep(awaited, wait_policy);
}

// std::atomic::wait would not do: it wakes only threads of the same process.
void ShmSegment::sleep(int awaited, const WaitPolicy& wait_policy) {
  if (wait_policy.observer) wait_policy.observer->on_long_wait();
  const Clock::time_point began = Clock::now();
  Clock::time_point check_at = began + least_check_interval;
  while (true) {
    const std::uint32_t seen = control_->futex.fetch_or(1) | 1;
    std::atomic_thread_fence(std::memory_order_seq_cst);  // Pairs with those in step() and give_up().
    // In this order: a failure that came after the last post is one of a later step.
    const char* reason = failure();
    if (have_all_posted(awaited)) return;
    if (reason) throw std::runtime_error(reason);
    const Clock::time_point now = Clock::now();
    if (now >= check_at) {
      check_at = now + std::clamp((now - began) / 64, least_check_interval, most_check_interval);
      throw_if_lost_or_late(std::chrono::floor<std::chrono::milliseconds>(now - began) >= wait_policy.timeout,
                            wait_policy);
    }
    const timespec interval{.tv_nsec = std::chrono::nanoseconds(check_at - now).count()};
    ::syscall(SYS_futex, &control_->futex, FUTEX_WAIT, seen, &interval, nullptr, 0);
  }
}

void ShmSegment::throw_if_lost_or_late(bool is_overdue, const WaitPolicy& wait_policy) const {
  std::vector<int> gone;
  std::vector<int> late;
  for (int member = 0; member < size_; ++member) {
    if (member != own_ && is_gone(file_, member)) gone.push_back(ranks_[member]);
  }
  // In this order: a member that has left in good order saw all posts of this step before.
  for (int member = 0; member < size_; ++member) {
    if (!has_posted(member)) late.push_back(ranks_[member]);
  }
  if (late.empty()) return;
  if (!gone.empty()) throw lost(gone);
  if (is_overdue) throw timed_out(wait_policy.timeout, describe_ranks(late));
}

const char* ShmSegment::failure() const {
  const std::uint32_t failed_by = control_->failed_by.load(std::memory_order_acquire);
  return failed_by == 0 ? nullptr : control_->reasons.at(failed_by - 1).data();
}

void ShmSegment::wake_sleepers() {
  std::uint32_t seen = control_->futex.load();
  // Whoever clears the bit makes the call, for all.
  if (seen % 2 != 0 && control_->futex.compare_exchange_strong(seen, seen + 1)) {
    ::syscall(SYS_futex, &control_->futex, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

void ShmSegment::give_up(const std::string& reason) {
  static std::mutex mutex;  // for this member's reason, which two of its threads may want to write
  const std::lock_guard lock(mutex);
  if (!failure()) {
    const std::string text = given_up(ranks_[own_], reason).what();
    text.copy(control_->reasons[own_].data(), control_->reasons[own_].size() - 1);
    std::uint32_t nobody = 0;
    control_->failed_by.compare_exchange_strong(nobody, own_ + 1, std::memory_order_acq_rel);
  }
  // Every member sees the failure before it can see what the caller now does to its tensors.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake_sleepers();
}

}  // namespace idist::detail::shm
