// What a remote launcher, the launcher that starts the others through ssh or srun, tells each of them to do.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/cli/command_line.hpp"

namespace idistrun::job {

// A node's rank in a job that somebody else has laid out: SLURM, or a remote launcher.
struct PresetRank {
  std::string job;  // a name that no other job has
  int node_rank = 0;
  std::vector<std::string> hosts;  // the ways to reach the node that listens, best first
  bool listens = false;
  std::vector<std::string> contacts;  // for a late node: others that may have become the coordinator when it connects
};

// Complete in itself: the remote launcher has read every file that an option names, and every PET_* variable.
struct LaunchRequest {
  cli::CommandLine line;
  std::string folder;
  cli::Environment environment;  // on top of the node's own
  std::string secret;
  std::string mark;  // what sets the node's messages to the remote launcher apart from the workers' output
  bool is_interactive = false;
  std::optional<int> umask;
  std::optional<PresetRank> preset;  // not set under srun, where the step has it
};

}  // namespace idistrun::job
