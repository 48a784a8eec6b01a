// How a member waits for another before it sleeps, from which it would take tens of microseconds to wake.
#pragma once

#include <sched.h>

#include <chrono>

namespace idist::detail::shm {

// Spins if the member has a core to itself, and then lets other threads run.
class Backoff {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Backoff(bool may_spin) : may_spin_(may_spin) {}

  // Called between two looks. Returns false once it is time to sleep.
  bool pause() {
    using namespace std::chrono_literals;
    // Reading the clock takes longer than a look at shared memory.
    if (may_spin_ && waited_ < 20us && ++turns_ % 32 != 0) {
      relax();
      return true;
    }
    if (began_ == Clock::time_point()) began_ = Clock::now();
    waited_ = Clock::now() - began_;
    if (waited_ >= 300us) return false;
    if (!may_spin_ || waited_ >= 20us) ::sched_yield();
    return true;
  }

  // What was awaited has come, and the next wait begins.
  void reset() { *this = Backoff(may_spin_); }
  Clock::time_point began() const { return began_; }

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  bool may_spin_;
  unsigned turns_ = 0;
  Clock::time_point began_{};
  Clock::duration waited_{};
};

}  // namespace idist::detail::shm
