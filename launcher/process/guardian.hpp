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
#include <set>

#include "launcher/process/descendants.hpp"
#include "launcher/process/descriptor.hpp"

namespace idistrun::process {

// How long a process may take to die of SIGKILL. A GPU driver can need many seconds to let one go.
inline constexpr std::chrono::seconds kill_timeout{30};

// One signal that the guardian received, as it is written to the lifeline.
struct Forwarded {
  int signal;
  pid_t sender;
};

struct AgentPipes {
  Descriptor lifeline;
  Descriptor signals;  // a signalfd for what is sent to the agent itself, and for SIGCHLD
};

struct GuardPolicy {
  std::set<int> stop_signals;
  std::set<int> other_signals;
  std::chrono::milliseconds wake_after;  // an agent that was stopped alone
  std::chrono::milliseconds grace;       // for the workers of one that does not take a stop signal
};

// Keeps USR1 and USR2 pending until guard() takes them. They would else end a launcher that is still reading its
// options.
void defer_user_signals();

// Runs `agent`, which must exit and not return, in a child. Forwards the policy's signals, apart from those that we
// were started with ignored. Returns how the agent ended; unless that was with 0, nothing that it started is left. No
// thread may exist yet.
Exit guard(const GuardPolicy& policy, const std::function<void(AgentPipes)>& agent);

// For an agent that stays behind after a success: its guardian returns `code`, and kills nothing.
void dismiss_guardian(int code);

}  // namespace idistrun::process
