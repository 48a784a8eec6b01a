// Turns one signal that arrives by several paths into one signal. A repeat on the same path is a new signal.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>

#include "rendezvous/protocol/basics.hpp"

namespace idistrun::membership {

class SignalMerger {
 public:
  static constexpr std::chrono::seconds window{2};

  bool is_new(int signal, std::uint64_t path, Time now) {
    Burst& burst = bursts_[signal];
    if (burst.passed == 0 || now - burst.last_passed > window) burst = {};
    if (++burst.seen[path] <= burst.passed) return false;
    ++burst.passed;
    burst.last_passed = now;
    return true;
  }

 private:
  struct Burst {
    Time last_passed;
    int passed = 0;
    std::map<std::uint64_t, int> seen;
  };
  std::map<int, Burst> bursts_;
};

}  // namespace idistrun::membership
