// Finds, reaps and kills the processes below this one. The caller is a subreaper, so no orphan gets out from under
// it, and keeps SIGCHLD blocked.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace idistrun::process {

struct Descendant {
  pid_t pid = 0;
  pid_t parent = 0;
  pid_t group = 0;
  pid_t session = 0;
  pid_t foreground_group = 0;         // of its terminal; -1 if it has none
  std::uint64_t handled_signals = 0;  // caught, or blocked as for sigwait

  bool handles(int signal) const;
};

struct Exit {
  pid_t pid = 0;
  int code = 0;
  int signal = 0;
  bool dumped_core = false;
  double cpu_seconds = 0;
  long peak_memory_bytes = 0;
};

// Chooses children to leave out, with all that is below them.
using Spare = std::function<bool(const Descendant& child)>;

std::vector<Descendant> descendants(const Spare& spare = nullptr);
bool has_children();

// A child that has ended, without waiting for one.
std::optional<Exit> reap_one();

// Kills and reaps until none is left. Returns those that outlast `timeout`, stuck in the kernel or not ours to kill.
std::vector<Descendant> kill_descendants(std::chrono::seconds timeout, const Spare& spare = nullptr);

// Whether the process catches the signal, or waits for it.
bool handles_signal(pid_t pid, int signal);

std::string process_name(pid_t pid);
// Such as "rsync (pid 12), ssh (pid 13) and 4 more". Never with arguments, which may hold secrets.
std::string name_processes(const std::vector<Descendant>& processes);

// Whether the process has a terminal, and another job has its foreground.
bool is_in_background(pid_t pid);

}  // namespace idistrun::process
