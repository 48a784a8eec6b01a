// Decides which processes of a worker's group get a stop signal. A program that handles it may mean to save first, and
// needs its helpers for that, such as a DataLoader's workers. A shell may handle it and not pass it on.
#pragma once

#include <algorithm>
#include <array>
#include <csignal>
#include <set>
#include <string>
#include <vector>

#include "launcher/process/vitals.hpp"

namespace idistrun::workers {

struct GroupMember {
  process::Vitals vitals;
  std::string program;  // the name of its executable file
  std::string name;     // as it has set it
};

struct StopTargets {
  std::set<pid_t> signalled;
  std::set<pid_t> spared;
  std::set<pid_t> savers;  // the topmost programs that handle the signal
};

// Parents come before their children in `group`.
inline StopTargets choose_stop_targets(const std::vector<GroupMember>& group, int signal) {
  constexpr std::array shells{"sh",   "ash", "bash",  "busybox", "csh",  "dash",
                              "fish", "ksh", "ksh93", "mksh",    "tcsh", "zsh"};
  StopTargets targets;
  std::set<pid_t> below_savers;
  for (const auto& [process, program, name] : group) {
    const bool is_helper = targets.savers.contains(process.parent) || below_savers.contains(process.parent);
    if (is_helper) below_savers.insert(process.pid);
    // Every Python handles SIGINT, and programs count on a terminal's sending it to their children too.
    const bool is_spared =
        is_helper && (signal != SIGINT || name == "pt_data_worker" || targets.spared.contains(process.parent));
    (is_spared ? targets.spared : targets.signalled).insert(process.pid);
    if (!is_helper && process.handles(signal) && std::ranges::count(shells, program) == 0)
      targets.savers.insert(process.pid);
  }
  return targets;
}

}  // namespace idistrun::workers
