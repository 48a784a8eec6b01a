// What the backend throws when a call cannot finish, in the same words within a node and between nodes. The launcher
// knows a victim of another rank by their beginnings: see launcher/diagnosis/last_words.cpp.
#pragma once

#include <chrono>
#include <system_error>
#include <vector>

#include "runtime/backends/describe_ranks.hpp"
#include "runtime/backends/waiting.hpp"

namespace idist::detail::shm {

// Its text reads the same on whichever member throws it.
class PeerFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline PeerFailure lost(const std::vector<int>& ranks) {
  return PeerFailure("shm lost " + describe_ranks(ranks) + ", which ended or left");
}

inline PeerFailure unreachable(int from, int to, const std::string& where, int problem) {
  return PeerFailure("shm lost rank " + std::to_string(to) + where + ", which rank " + std::to_string(from) +
                     " cannot reach: " + std::generic_category().message(problem));
}

inline PeerFailure given_up(int rank, const std::string& reason) {
  return PeerFailure("shm was given up by rank " + std::to_string(rank) + ": " + reason);
}

inline Timeout timed_out(std::chrono::milliseconds timeout, const std::string& awaited) {
  return Timeout("shm timed out after " + std::to_string(timeout.count()) + " ms of waiting for " + awaited);
}

inline std::runtime_error wrong_size(int from, std::size_t sent, int to, std::size_t expected) {
  return std::runtime_error("rank " + std::to_string(from) + " sent " + std::to_string(sent) + " bytes to rank " +
                            std::to_string(to) + ", which expected " + std::to_string(expected));
}

}  // namespace idist::detail::shm
