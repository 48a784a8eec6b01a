// The small values that all of the protocol is made of.
#pragma once

#include <chrono>
#include <csignal>
#include <string>

namespace idistrun::membership {

using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::milliseconds;

// A reading of one agent's clock. Others only hand it back.
using ClockReading = Duration;

// Random, and new each time an agent starts. So an agent that has forgotten its promises is somebody else.
using NodeId = std::string;

inline constexpr int unstated = -1;
inline constexpr int world_size_limit = 1 << 20;
// A scheduler's warning to save and stop. Running workers decide what it means; with none, it ends the job.
inline constexpr int pause_signal = SIGUSR1;

struct Contact {
  NodeId id;  // empty for whoever has the port
  std::string host;
  std::string address;  // or a name, or a comma list of them. Empty for the machine of the agent that says so
  int port = 0;

  bool operator==(const Contact&) const = default;
};

// All nodes of a job state the same.
struct Bounds {
  int min_nodes = 1;
  int max_nodes = 1;
  bool is_elastic = false;
  int min_workers = 1;
  int max_workers = world_size_limit;

  bool operator==(const Bounds&) const = default;
};

}  // namespace idistrun::membership
