// Has the kernel kill a process group if we die, for when the guardian is killed at the same moment.
#pragma once

#include <sys/types.h>

#include "launcher/process/descriptor.hpp"

namespace idistrun::process {

// We hold both ends of a pipe. When either closes, the other sends its owner, the group, SIGKILL in place of SIGIO.
class DeadManSwitch {
 public:
  // Does nothing where descriptors are scarce, since the job has better use for them.
  explicit DeadManSwitch(pid_t group);
  DeadManSwitch(const DeadManSwitch&) = delete;
  DeadManSwitch& operator=(const DeadManSwitch&) = delete;
  // Kills nothing.
  ~DeadManSwitch();

 private:
  Pipe pipe_;
};

}  // namespace idistrun::process
