// Finds, reaps and kills the processes below this one. The caller is a subreaper, so no orphan gets out from under
// it, and keeps SIGCHLD blocked.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launcher/process/vitals.hpp"

namespace idistrun::process {

struct Exit {
  pid_t pid = 0;
  int code = 0;
  int signal = 0;
  bool dumped_core = false;
  double cpu_seconds = 0;
  long peak_memory_bytes = 0;
};

// Chooses children to leave out, with all that is below them.
using Spare = std::function<bool(const Vitals& child)>;

std::vector<Vitals> descendants(const Spare& spare = nullptr);
bool has_children();

// A child that has ended, without waiting for one.
std::optional<Exit> reap_one();

// Kills and reaps until none is left. Returns those that outlast `timeout`, stuck in the kernel or not ours to kill.
std::vector<Vitals> kill_descendants(std::chrono::seconds timeout, const Spare& spare = nullptr);

// Whether the process catches the signal, or waits for it.
bool handles_signal(pid_t pid, int signal);

// Such as "rsync (pid 12), ssh (pid 13) and 4 more". Never with arguments, which may hold secrets.
std::string name_processes(const std::vector<Vitals>& processes);

// Whether the process has a terminal, and another job has its foreground.
bool is_in_background(pid_t pid);

}  // namespace idistrun::process
