// The launcher runs in short bursts, often beside workers that keep every core busy. From Linux 6.12 on, a thread that
// asks for a short time slice gets its turn sooner, though no larger a share. Older kernels report no slice.
#pragma once

#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

namespace idistrun::process {

class TimeSlice {
 public:
  // For this thread, and whatever it starts from now on.
  static void shorten() { usual_nanoseconds_ = exchange(shortest_nanoseconds); }
  // For a child that is about to run a program. It makes nothing but system calls.
  static void restore() {
    if (usual_nanoseconds_ != 0) exchange(usual_nanoseconds_);
  }

 private:
  static constexpr std::uint64_t shortest_nanoseconds = 100'000;
  static inline std::uint64_t usual_nanoseconds_ = 0;

  // Returns the slice that it has replaced, or 0.
  static std::uint64_t exchange(std::uint64_t nanoseconds) {
    // The kernel's sched_attr, which only the newest glibc declares.
    struct {
      std::uint32_t size, policy;
      std::uint64_t flags;
      std::int32_t nice;
      std::uint32_t priority;
      std::uint64_t runtime, deadline, period;
    } settings{};
    if (syscall(SYS_sched_getattr, 0, &settings, sizeof settings, 0) != 0) return 0;
    if (settings.policy != SCHED_OTHER || settings.runtime == 0) return 0;
    const std::uint64_t before = settings.runtime;
    settings.runtime = nanoseconds;
    return syscall(SYS_sched_setattr, 0, &settings, 0) == 0 ? before : 0;
  }
};

}  // namespace idistrun::process
