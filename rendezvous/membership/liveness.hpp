// Finds silent peers. Silence is counted in our own beats and not by the clock, so that a process that was itself
// suspended does not wake up and blame everyone else.
#pragma once

#include <algorithm>
#include <chrono>
#include <string>

#include "rendezvous/membership/messages.hpp"

namespace idistrun::membership {

inline constexpr std::chrono::seconds silence_reported_after{10};
// After a second Ctrl-C.
inline constexpr std::chrono::seconds hurried_patience{2};

inline std::string silence_warning(const std::string& host) {
  return host + " has been silent for " + std::to_string(silence_reported_after.count()) +
         " s; it is given up at --node-timeout";
}

class Liveness {
 public:
  enum class Finding { alive, newly_silent, lost };

  explicit Liveness(Duration timeout)
      : interval_(std::clamp<Duration>(timeout / 5, Duration(20), std::chrono::seconds(1))),
        give_up_after_(timeout / interval_ + 1) {}

  Duration interval() const { return interval_; }

  // `beats` is how many we have counted since we last heard the peer.
  Finding judge(long beats) const {
    if (beats > give_up_after_) return Finding::lost;
    return beats == report_after() ? Finding::newly_silent : Finding::alive;
  }
  bool was_reported(long beats) const { return beats >= report_after(); }
  long seconds(long beats) const { return std::chrono::floor<std::chrono::seconds>(interval_ * (beats - 1)).count(); }

  // The user wants out at once, and should not have to sit through the timeout.
  void hurry() { give_up_after_ = std::min(give_up_after_, 2L); }

 private:
  long report_after() const { return silence_reported_after / interval_ + 1; }

  Duration interval_;
  long give_up_after_;
};

}  // namespace idistrun::membership
