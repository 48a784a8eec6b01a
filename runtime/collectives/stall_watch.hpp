// Ranks whose calls do not fit together often wait for each other, and never reach the barrier that would say so.
// So a rank that has made no call for some seconds posts its last one in the group's store, and compares the one
// posted before with its own of that number. A job that is busy never touches the store.
#pragma once

#include <c10/util/Synchronized.h>

#include <future>
#include <list>
#include <memory>

#include "runtime/collectives/communicator.hpp"

namespace idist::detail {

class StallWatch {
 public:
  ~StallWatch() { stop(); }

  // Ignores a group that has no store or no other member, or whose backend compares every call.
  void watch(const std::shared_ptr<Communicator>& group);
  void stop();

 private:
  struct Watched;
  // The groups that the thread has yet to take up.
  using Arrivals = c10::Synchronized<std::list<Watched>>;

  std::shared_ptr<Arrivals> arrivals_;
  std::promise<void> stop_;
  std::future<void> ended_;
};

}  // namespace idist::detail
