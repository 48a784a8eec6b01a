// How membership asks what the end of a generation means, without knowing anything about processes.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/protocol/messages.hpp"
#include "runtime/base/exit_codes.hpp"
#include "runtime/base/stop_request.hpp"

namespace idistrun::membership {

inline constexpr int pause_code = idist::stop_request::exit_code;
inline constexpr int time_limit_code = idist::exit_codes::time_limit;
inline constexpr int rendezvous_failure_code = idist::exit_codes::launcher_failure;

struct LostNode {
  NodeAssignment place;
  Disconnect how;
};

struct Interruption {
  Interrupt request;
  std::string host;
  bool after_failure = false;  // it only hastened an end that had begun
};

struct Ending {
  std::vector<Evidence> evidence;  // nodes that reported a failure come first, in the order in which they did
  std::vector<LostNode> lost;
  std::optional<Interruption> interruption;
  int restarts = 0;
  bool had_pause_signal = false;
};

struct Ruling {
  Finish finish;
  std::optional<Reason> restart_reason;  // set if another generation might do better
  std::optional<int> blamed_rank;        // if the fault may be its node's
  bool could_not_start = false;
  bool is_pause = false;  // a worker has ended on a request to, which no regrouping may undo
  Failure failure;        // with a restart_reason
};

inline Reason reason_for(const Interrupt& request, const std::string& host) {
  if (request.time_limit) return {Reason::Kind::time_limit, host};
  return {.kind = Reason::Kind::interrupted, .host = host, .signal = request.signal};
}

// The result of a job that has no running workers to take the signal.
inline Finish interrupted(const Interrupt& request, const std::string& host, Finish::Stage stage) {
  return {request.time_limit ? time_limit_code : idist::exit_codes::of_signal(request.signal),
          Finish::Kind::interrupted, reason_for(request, host), stage};
}

// The result of a node that cannot join the job, or stay in it.
inline Finish node_failure(Finish::Kind kind, const std::string& text) {
  return {.code = rendezvous_failure_code, .kind = kind, .text = text, .node_only = true};
}

// Must be pure: the state machines are only as deterministic as their judge.
using Judge = std::function<Ruling(const Ending&)>;

}  // namespace idistrun::membership
