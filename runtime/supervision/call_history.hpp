// The collectives that a rank has called in one group, kept so that ranks can compare them. No effects.
#pragma once

#include <cstdint>
#include <deque>

#include "runtime/backends/call.hpp"

namespace idist::detail {

// A call with its position among the group's collectives, from 1. Messages have none.
struct CallRecord {
  Call call;
  std::uint64_t number = 0;
};

class CallHistory {
 public:
  static constexpr std::size_t capacity = 65536;

  CallRecord append(const Call& call) {
    fingerprint_ = mix(fingerprint_, call.digest());
    if (entries_.size() == capacity) entries_.pop_front();
    entries_.push_back({call, fingerprint_});
    return {call, ++count_};
  }
  // For a group whose backend compares every call itself.
  CallRecord count_only(const Call& call) { return {call, ++count_}; }
  // Drops the calls so far, on which the ranks have agreed.
  void settle() { entries_.clear(); }

  std::uint64_t count() const { return count_; }
  std::uint64_t fingerprint() const { return fingerprint_; }

  // The calls from oldest() to count() are still known, each with the fingerprint of all calls up to it.
  std::uint64_t oldest() const { return count_ - entries_.size() + 1; }
  const Call& call_at(std::uint64_t number) const { return entries_.at(number - oldest()).call; }
  std::uint64_t fingerprint_at(std::uint64_t number) const { return entries_.at(number - oldest()).fingerprint; }

 private:
  struct Entry {
    Call call;
    std::uint64_t fingerprint;
  };

  std::deque<Entry> entries_;
  std::uint64_t count_ = 0;
  std::uint64_t fingerprint_ = 0;
};

}  // namespace idist::detail
