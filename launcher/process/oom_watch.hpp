// Tells the kernel's out-of-memory kills from any other SIGKILL.
#pragma once

#include <sys/types.h>

#include <string>

namespace idistrun::process {

class OomWatch {
 public:
  // Kills before now do not count.
  OomWatch();

  bool accounts_for(pid_t killed) const;

 private:
  std::string cgroup_file_;  // empty if our cgroup has no counter
  long cgroup_kills_;
  long machine_kills_;
};

}  // namespace idistrun::process
