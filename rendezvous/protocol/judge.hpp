// How membership asks what the end of a generation means, without knowing anything about processes.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/protocol/messages.hpp"

namespace idistrun::membership {

inline constexpr int pause_code = 75;
inline constexpr int time_limit_code = 124;
inline constexpr int rendezvous_failure_code = 125;

struct LostNode {
  NodeAssignment place;
  std::string how;
};

struct Interruption {
  Interrupt request;
  std::string host;
  bool after_failure = false;  // it only hastened an end that had begun
};

struct Ending {
  std::vector<std::string> evidence;  // nodes that reported a failure come first, in the order in which they did
  std::vector<LostNode> lost;
  std::optional<Interruption> interruption;
  int restarts = 0;
  bool had_pause_signal = false;
};

struct Ruling {
  Finish finish;
  std::optional<std::string> restart_reason;  // set if another generation might do better
  std::optional<int> blamed_rank;             // if the fault may be its node's
  bool could_not_start = false;
  bool is_pause = false;     // a worker has ended on a request to, which no regrouping may undo
  int finished_workers = 0;  // that succeeded without being told to stop
};

inline Finish pause_result(const std::string& when, const std::string& detail) {
  return {pause_code, "stopped on request: SIGUSR1 came " + when + "; start the job again to go on\n" + detail};
}

// Must be pure: the state machines are only as deterministic as their judge.
using Judge = std::function<Ruling(const Ending&)>;

}  // namespace idistrun::membership
