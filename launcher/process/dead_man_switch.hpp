// Has the kernel kill a process group if we die, for when the guardian is killed at the same moment.
#pragma once

#include <fcntl.h>
#include <sys/types.h>
#include <unistd.h>

#include <csignal>
#include <system_error>

#include "launcher/process/descriptor.hpp"

namespace idistrun::process {

// We hold both ends of a pipe. When either closes, the other sends its owner, the group, SIGKILL in place of SIGIO.
class DeadManSwitch {
 public:
  // Does nothing where descriptors are scarce, since the job has better use for them.
  explicit DeadManSwitch(pid_t group) {
    try {
      pipe_ = open_pipe();
    } catch (const std::system_error&) {
      return;
    }
    if (pipe_.write_end.get() > sysconf(_SC_OPEN_MAX) / 8) {
      pipe_ = {};
      return;
    }
    for (const int end : {pipe_.read_end.get(), pipe_.write_end.get()}) {
      if (fcntl(end, F_SETOWN, -group) == 0 && fcntl(end, F_SETSIG, SIGKILL) == 0) fcntl(end, F_SETFL, O_ASYNC);
    }
  }

  DeadManSwitch(const DeadManSwitch&) = delete;
  DeadManSwitch& operator=(const DeadManSwitch&) = delete;

  // Kills nothing.
  ~DeadManSwitch() {
    if (!pipe_.read_end) return;
    for (const int end : {pipe_.read_end.get(), pipe_.write_end.get()}) fcntl(end, F_SETFL, 0);
  }

 private:
  Pipe pipe_;
};

}  // namespace idistrun::process
