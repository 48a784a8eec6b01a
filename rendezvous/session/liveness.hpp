// How long silence is borne.
#pragma once

#include <algorithm>
#include <chrono>
#include <string>

#include "rendezvous/protocol/reason.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace idistrun::membership {

inline constexpr std::chrono::seconds silence_reported_after{10};
// After a second Ctrl-C.
inline constexpr std::chrono::seconds hurried_timeout{2};

inline Reason silence_warning(const std::string& host) {
  return {.kind = Reason::Kind::node_silent, .host = host, .stall = silence_reported_after};
}

// The beats by which a lease outlasts the timeout would only puzzle the user.
inline Disconnect lost_to_silence(Duration silence, const Timing& timing) {
  return {.kind = Disconnect::Kind::silent, .silence = std::min(silence, timing.node_timeout())};
}

// For the connection between a remote launcher and a launcher. Silence is counted in one's own beats and not by the
// clock, so that a process that was itself suspended does not wake up and blame the other.
class Liveness {
 public:
  explicit Liveness(Duration timeout)
      : interval_(std::clamp<Duration>(timeout / 5, Duration(20), std::chrono::seconds(1))),
        give_up_after_(timeout / interval_ + 1) {}

  Duration interval() const { return interval_; }
  // `beats` is how many we have counted since we last heard the peer.
  bool is_lost(long beats) const { return beats > give_up_after_; }

 private:
  Duration interval_;
  long give_up_after_;
};

}  // namespace idistrun::membership
