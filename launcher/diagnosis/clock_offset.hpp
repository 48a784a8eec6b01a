// How far another node's clock is ahead of ours, from one question and its answer.
#pragma once

#include <algorithm>
#include <cstdint>

namespace idistrun::diagnosis {

// In microseconds since the epoch. `heard` and `answered` are by the other node's clock, and may be nonsense.
struct Exchange {
  std::int64_t asked = 0;
  std::int64_t heard = 0;
  std::int64_t answered = 0;
  std::int64_t received = 0;
};

// Wraps around instead of overflowing.
constexpr std::int64_t time_between(std::int64_t earlier, std::int64_t later) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(later) - static_cast<std::uint64_t>(earlier));
}

// The least offset with which neither message has arrived before it was sent. So a slow network does not make equal
// clocks differ, and the error is at most one message's way.
constexpr std::int64_t clock_offset(const Exchange& times) {
  const std::int64_t least = time_between(times.received, times.answered),
                     most = time_between(times.asked, times.heard);
  return least > 0 ? least : std::min<std::int64_t>(most, 0);
}

}  // namespace idistrun::diagnosis
