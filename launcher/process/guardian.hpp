// Splits the launcher in two, so that either half can clean up when the other is killed:
//
//   guardian (the pid that the user started) -> agent -> workers
//
// Both are subreapers. If the agent dies, its descendants fall to the guardian, which kills them. If the guardian
// dies, the agent sees the lifeline close. The agent has a session of its own, so one signal to a group cannot end
// both.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <optional>
#include <set>

#include "launcher/process/descendants.hpp"
#include "launcher/process/descriptor.hpp"

namespace idistrun::process {

// How long a process may take to die of SIGKILL. A GPU driver can need many seconds to let one go.
inline constexpr std::chrono::seconds kill_patience{30};

// One signal that the guardian received, as it is written to the lifeline.
struct Forwarded {
  int signal;
  pid_t sender;
};

struct AgentLines {
  Descriptor lifeline;
  Descriptor signals;  // a signalfd for what is sent to the agent itself, and for SIGCHLD
};

// Runs `agent`, which must exit and not return, in a child. Forwards `signals`, apart from those that we were started
// with ignored. Returns how the agent ended; unless that was with 0, nothing that it started is left.
// An agent that stays stopped for `stop_limit` has its descendants killed, since other nodes go on without it.
// No thread may exist yet.
Exit guard(const std::set<int>& signals, std::optional<std::chrono::milliseconds> stop_limit,
           const std::function<void(AgentLines)>& agent);

}  // namespace idistrun::process
