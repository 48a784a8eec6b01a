#include "launcher/process/dead_man_switch.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <system_error>

namespace idistrun::process {

DeadManSwitch::DeadManSwitch(pid_t group) {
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

DeadManSwitch::~DeadManSwitch() {
  if (!pipe_.read_end) return;
  for (const int end : {pipe_.read_end.get(), pipe_.write_end.get()}) fcntl(end, F_SETFL, 0);
}

}  // namespace idistrun::process
