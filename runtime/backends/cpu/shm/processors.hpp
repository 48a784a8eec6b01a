// How much processor this process may use, which decides whether waiting by spinning pays.
#pragma once

#include <sched.h>

#include <span>

namespace idist::detail::shm {

struct Processors {
  cpu_set_t allowed;
  // The tightest quota of its control groups, in cores. Infinite if there is none.
  double quota;

  static Processors of_this_process();
};

// Whether each of these processes can run all the time.
bool has_a_core_each(std::span<const Processors> processes);

}  // namespace idist::detail::shm
