// Ranks whose calls do not fit together often wait for each other, and never reach the barrier that would say so.
// So a rank that has made no call for some seconds posts its last one in the group's store, and compares the one
// posted before with its own of that number. A job that is busy never touches the store.
#pragma once

#include <future>
#include <memory>

#include "runtime/collectives/communicator.hpp"

namespace idist::detail {

class StallWatch {
 public:
  StallWatch() = default;
  StallWatch(const StallWatch&) = delete;
  StallWatch& operator=(const StallWatch&) = delete;
  ~StallWatch() { stop(); }

  // Ignores a group that has no store or no other member, or whose backend compares every call.
  void watch(const std::shared_ptr<Communicator>& group);
  void stop();

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  std::future<void> ended_;
};

}  // namespace idist::detail
