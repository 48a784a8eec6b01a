// Decides which processes of a worker's group get a stop signal. A program that handles it may mean to save first, and
// needs its helpers for that, such as a DataLoader's workers, and the readers of its output, such as a `tee`.
// A shell may handle it and not pass it on.
#pragma once

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdint>
#include <ranges>
#include <set>
#include <string>
#include <vector>

#include "launcher/process/vitals.hpp"

namespace idistrun::workers {

struct GroupMember {
  process::Vitals vitals;
  std::string program;  // the name of its executable file
  std::string name;     // as it has set it
  // The pipes behind its stdin, stdout and stderr; 0 for none.
  std::array<std::uint64_t, 3> pipes{};

  bool is_shell() const {
    constexpr std::array shells{"sh",   "ash", "bash",  "busybox", "csh",  "dash",
                                "fish", "ksh", "ksh93", "mksh",    "tcsh", "zsh"};
    return std::ranges::count(shells, program) > 0;
  }
  bool may_save(int signal) const { return vitals.handles(signal) && !is_shell(); }
};

struct StopTargets {
  std::set<pid_t> signalled;
  std::set<pid_t> spared;
  std::set<pid_t> savers;  // the topmost programs that handle the signal
};

// What follows a saver in a pipeline ends by itself, at the end of its input. Its death would be the saver's SIGPIPE.
inline void spare_readers(const std::vector<GroupMember>& group, int signal, StopTargets& targets) {
  // A shell above a saver must not go on to its next step.
  std::set<pid_t> savers_and_above;
  for (const GroupMember& member : std::views::reverse(group)) {
    if (member.may_save(signal) || savers_and_above.contains(member.vitals.pid))
      savers_and_above.insert({member.vitals.pid, member.vitals.parent});
  }
  std::set<pid_t> writers = targets.savers, readers;
  std::set<std::uint64_t> pipes;
  for (std::size_t known = 0; known < writers.size();) {
    known = writers.size();
    for (const GroupMember& member : group) {
      if (writers.contains(member.vitals.pid)) pipes.insert({member.pipes[1], member.pipes[2]});
    }
    pipes.erase(0);
    for (const GroupMember& member : group) {
      const pid_t pid = member.vitals.pid;
      const bool reads = pipes.contains(member.pipes[0]) || readers.contains(member.vitals.parent);
      if (!reads || savers_and_above.contains(pid)) continue;
      readers.insert(pid);
      writers.insert(pid);
      targets.signalled.erase(pid);
      targets.spared.insert(pid);
    }
  }
}

// Parents come before their children in `group`.
inline StopTargets choose_stop_targets(const std::vector<GroupMember>& group, int signal) {
  StopTargets targets;
  std::set<pid_t> below_savers;
  for (const GroupMember& member : group) {
    const process::Vitals& process = member.vitals;
    const bool is_helper = targets.savers.contains(process.parent) || below_savers.contains(process.parent);
    if (is_helper) below_savers.insert(process.pid);
    // Every Python handles SIGINT, and programs count on a terminal's sending it to their children too.
    const bool is_spared =
        is_helper && (signal != SIGINT || member.name == "pt_data_worker" || targets.spared.contains(process.parent));
    (is_spared ? targets.spared : targets.signalled).insert(process.pid);
    if (!is_helper && member.may_save(signal)) targets.savers.insert(process.pid);
  }
  spare_readers(group, signal, targets);
  return targets;
}

}  // namespace idistrun::workers
