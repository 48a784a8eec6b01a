// A rank that waits for its GPU does not notice that a peer has died. If it also takes TERM for a request to stop, its
// launcher waits out the whole shutdown timeout before each restart. So once a TERM has gone unanswered and a peer is
// gone, which means that the ranks can no longer agree to stop, this lets the TERM end the process after all.
#pragma once

#include <thread>

#include "runtime/collectives/communicator.hpp"

namespace idist::detail {

class PeerWatch {
 public:
  // The group's host channel reports closed peers.
  void watch(const Communicator& world);
  void stop() { thread_ = {}; }

 private:
  std::jthread thread_;
};

}  // namespace idist::detail
