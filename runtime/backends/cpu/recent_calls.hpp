// A group's last collectives, for the launcher's hook in Python, where PyTorch's flight recorder does not have them.
#pragma once

#include <chrono>
#include <deque>
#include <mutex>
#include <vector>

#include "runtime/backends/call.hpp"

namespace idist::detail::shm {

// Safe from any thread. Calls end in the order in which they began, so only their count is told.
class RecentCalls {
 public:
  struct Entry {
    std::uint64_t number;  // from 1
    Call call;
    std::chrono::system_clock::time_point began;
    bool has_ended = false;
  };

  void begin(const Call& call) {
    const std::lock_guard lock(mutex_);
    entries_.push_back({++begun_, call, std::chrono::system_clock::now()});
  }

  void end() {
    const std::lock_guard lock(mutex_);
    entries_[entries_.size() - (begun_ - ended_++)].has_ended = true;
    if (entries_.size() > ended_kept + (begun_ - ended_)) entries_.pop_front();
  }

  // How many have begun, and how many have ended.
  std::pair<std::uint64_t, std::uint64_t> counts() const {
    const std::lock_guard lock(mutex_);
    return {begun_, ended_};
  }

  std::vector<Entry> entries() const {
    const std::lock_guard lock(mutex_);
    return {entries_.begin(), entries_.end()};
  }

 private:
  static constexpr std::size_t ended_kept = 64;

  mutable std::mutex mutex_;
  std::deque<Entry> entries_;
  std::uint64_t begun_ = 0;
  std::uint64_t ended_ = 0;
};

}  // namespace idist::detail::shm
