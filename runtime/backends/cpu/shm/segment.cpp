#include "runtime/backends/cpu/shm/segment.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <cstring>
#include <stdexcept>

#include "runtime/backends/call.hpp"
#include "runtime/backends/cpu/shm/processors.hpp"

namespace idist::detail::shm {

// The file is zeros at first, which is the starting state of all that is in it.
struct ShmSegment::Commons {
  enum Health : std::uint32_t { sound, failing, failed };

  // A futex. Odd while somebody sleeps on it, or is about to.
  std::atomic<std::uint32_t> bell;
  // `failed` is stored with release order, for the reason.
  std::atomic<Health> health;
  std::array<char, 500> reason;
  std::array<Processors, max_members> processors;
  alignas(4096) std::array<Post, 2 * (max_members + 64)> posts;
};

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto spinning_time = 20us;
constexpr auto yielding_time = 300us;
constexpr auto check_interval = 20ms;

// Long enough to make a step's cost small, and all of a member's together short enough to stay in its cache.
std::size_t cell_bytes_for(int members) {
  return std::min(ShmSegment::notice_bytes, std::bit_floor((512UL << 10) / members));
}

std::size_t message_bytes_for(int members) {
  return members * (2 * ShmSegment::notice_bytes + members * cell_bytes_for(members));
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Each member locks one byte of the file. The kernel drops the lock when the process ends; a forked child, which
// would keep a socket or a pipe open, does not inherit it; and it needs no pid, which containers do not share.
struct flock life_of(int member) { return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = member, .l_len = 1}; }

bool is_gone(const Descriptor& file, int member) {
  struct flock lock = life_of(member);
  return ::fcntl(file.get(), F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

}  // namespace

Descriptor ShmSegment::make_file(int members) {
  Descriptor file = make_memory_file("idist-group");
  grow(file, sizeof(Commons) + message_bytes_for(members));
  return file;
}

ShmSegment::ShmSegment(Descriptor file, std::vector<int> ranks, int own)
    : file_(std::move(file)),
      ranks_(std::move(ranks)),
      size_(static_cast<int>(ranks_.size())),
      own_(own),
      cell_bytes_(cell_bytes_for(size_)),
      mapping_(map(file_, 0, sizeof(Commons) + message_bytes_for(size_))),
      commons_(reinterpret_cast<Commons*>(mapping_.get())),
      posts_(commons_->posts.data()),
      notices_(mapping_.get() + sizeof(Commons)),
      cells_(notices_ + 2 * notice_bytes * size_) {
  commons_->processors.at(own_) = Processors::of_this_process();
  if (struct flock lock = life_of(own_); ::fcntl(file_.get(), F_SETLK, &lock) != 0) throw_errno("fcntl(F_SETLK)");
}

void ShmSegment::choose_pace() { may_spin_ = has_a_core_each(std::span(commons_->processors).first(size_)); }

bool ShmSegment::step(std::uint64_t signature, HeapRegion place, const WaitPolicy& wait_policy) {
  // This also vouches for what was read since the last step: a member gives up before it frees its tensor.
  if (has_failed()) throw std::runtime_error(commons_->reason.data());
  Post& own = post(own_, ++step_);
  own.signature = signature;
  own.tells_place = place != nowhere;
  if (own.tells_place) std::memcpy(own.words.data(), &place, sizeof place);
  own.step.store(step_, std::memory_order_release);
  if (wait_policy.observer) wait_policy.observer->sees_post();
  if (int awaited = 0; !have_all_posted(awaited)) wait(awaited, wait_policy);
  // Pairs with the fence in sleep(): either the sleeper sees this member's post, or this member sees the bell set.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (commons_->bell.load(std::memory_order_relaxed) % 2 != 0) wake_sleepers();
  bool all_agree = true;
  bool any_tells_place = false;
  for (int member = 0; member < size_; ++member) {
    all_agree &= post(member, step_).signature == signature;
    any_tells_place |= post(member, step_).tells_place;
  }
  // One that has given up may have freed the tensor that its post names.
  if (any_tells_place && has_failed()) throw std::runtime_error(commons_->reason.data());
  return all_agree;
}

HeapRegion ShmSegment::place_told_by(int member) const {
  HeapRegion place = nowhere;
  if (const Post& told = post(member, step_); told.tells_place) std::memcpy(&place, told.words.data(), sizeof place);
  return place;
}

bool ShmSegment::have_all_posted(int& awaited) const {
  while (awaited < size_ && (awaited == own_ || has_posted(awaited))) ++awaited;
  return awaited == size_;
}

void ShmSegment::wait(int awaited, const WaitPolicy& wait_policy) {
  const auto spin = [&] {
    for (int turn = 0; turn < 64; ++turn) {
      relax();
      if (have_all_posted(awaited)) return true;
    }
    return false;
  };
  if (may_spin_ && spin()) return;
  const Clock::time_point began = Clock::now();
  for (Clock::duration waited{}; waited < yielding_time; waited = Clock::now() - began) {
    if (may_spin_ && waited < spinning_time) {
      if (spin()) return;
    } else {
      ::sched_yield();
      if (have_all_posted(awaited)) return;
    }
  }
  sleep(awaited, wait_policy);
}

// std::atomic::wait would not do: it wakes only threads of the same process.
void ShmSegment::sleep(int awaited, const WaitPolicy& wait_policy) {
  if (wait_policy.observer) wait_policy.observer->sees_wait();
  const Clock::time_point began = Clock::now();
  Clock::time_point checked = began;
  while (true) {
    const std::uint32_t bell = commons_->bell.fetch_or(1) | 1;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    // In this order: a failure that came after the last post is one of a later step.
    const bool had_failed = has_failed();
    if (have_all_posted(awaited)) return;
    if (had_failed) throw std::runtime_error(commons_->reason.data());
    if (const Clock::time_point now = Clock::now(); now - checked >= check_interval) {
      checked = now;
      require_hope(std::chrono::floor<std::chrono::milliseconds>(now - began) >= wait_policy.timeout, wait_policy);
    }
    const timespec interval{.tv_nsec = std::chrono::nanoseconds(check_interval).count()};
    ::syscall(SYS_futex, &commons_->bell, FUTEX_WAIT, bell, &interval, nullptr, 0);
  }
}

void ShmSegment::require_hope(bool is_overdue, const WaitPolicy& wait_policy) const {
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
  if (!gone.empty()) throw std::runtime_error("shared memory lost " + describe_ranks(gone) + ", which ended or left");
  if (is_overdue) {
    throw std::runtime_error("shared memory timed out after " + std::to_string(wait_policy.timeout.count()) +
                             " ms of waiting for " + describe_ranks(late));
  }
}

bool ShmSegment::has_failed() const { return commons_->health.load(std::memory_order_acquire) == Commons::failed; }

void ShmSegment::wake_sleepers() {
  std::uint32_t bell = commons_->bell.load();
  // Whoever clears the bit makes the call, for all.
  if (bell % 2 != 0 && commons_->bell.compare_exchange_strong(bell, bell + 1)) {
    ::syscall(SYS_futex, &commons_->bell, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

void ShmSegment::give_up(const std::string& reason) {
  if (auto sound = Commons::sound; !commons_->health.compare_exchange_strong(sound, Commons::failing)) return;
  const std::string text = "shared memory was given up by rank " + std::to_string(ranks_[own_]) + ": " + reason;
  text.copy(commons_->reason.data(), commons_->reason.size() - 1);
  commons_->health = Commons::failed;
  wake_sleepers();
}

}  // namespace idist::detail::shm
