// The waits that follow from --node-timeout.
//
// A node's workers run on a lease, which counts from the sending of a ping that was answered, and never from a receipt.
// So however long messages take, whoever last heard a node at time t knows its workers to be gone at t + vacated().
#pragma once

#include <algorithm>
#include <chrono>

#include "rendezvous/protocol/basics.hpp"

namespace idistrun::membership {

inline constexpr std::chrono::seconds call_timeout{5};
// For all nodes to find a new coordinator.
inline constexpr std::chrono::seconds successor_wait{3};

class Timing {
 public:
  explicit Timing(Duration node_timeout) : timeout_(node_timeout) {}

  Duration beat() const { return std::clamp<Duration>(timeout_ / 20, Duration(20), std::chrono::seconds(1)); }
  // After this much silence, the connection itself is in doubt.
  Duration doubt() const {
    return std::min(std::max<Duration>(4 * beat(), std::chrono::seconds(1)), timeout_ / 2 + beat());
  }
  // A lease is three beats old when a break begins, and needs five more to be renewed when it ends.
  Duration lease() const { return timeout_ + 8 * beat(); }
  // Workers that have outlasted their lease by half the timeout are killed.
  Duration fence() const { return lease() + timeout_ / 2; }
  Duration vacated() const { return fence() + std::chrono::seconds(1); }
  // An agent that is this late was suspended.
  Duration pause() const { return std::max<Duration>(timeout_ / 2, 2 * beat()); }

  Duration node_timeout() const { return timeout_; }

 private:
  Duration timeout_;
};

}  // namespace idistrun::membership
