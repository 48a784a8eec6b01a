// How a member waits for another before it sleeps, from which it would take tens of microseconds to wake.
#pragma once

#include <sched.h>

#include <chrono>

namespace idist::detail::shm {

// Lets other threads run. A member that has a core to itself stays awake for longer than the pauses within a large
// transfer, and first spins if it looks only at memory. A look at a socket takes as long as a yield anyway.
class Backoff {
 public:
  using Clock = std::chrono::steady_clock;

  Backoff(bool has_core, bool uses_sockets) : has_core_(has_core), may_spin_(has_core && !uses_sockets) {}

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
    if (is_over()) return false;
    if (!may_spin_ || waited_ >= 20us) ::sched_yield();
    return true;
  }

  bool is_over() const { return waited_ >= std::chrono::microseconds(has_core_ ? 5000 : 300); }
  // What was awaited has come, and the next wait begins.
  void reset() {
    turns_ = 0;
    began_ = {};
    waited_ = {};
  }
  Clock::time_point began() const { return began_; }

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  bool has_core_;
  bool may_spin_;
  unsigned turns_ = 0;
  Clock::time_point began_{};
  Clock::duration waited_{};
};

}  // namespace idist::detail::shm
