// A remote launcher starts a launcher on each of the job's nodes through ssh or srun, and reports for them all.
// This is what it is to do, and what it tells each of them to do.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launcher/cli/command_line.hpp"
#include "launcher/config/hosts.hpp"
#include "launcher/job/spec.hpp"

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
  std::string window;  // rows, a blank and columns, if the node's stdout leads to a terminal
  std::optional<int> umask;
  std::optional<PresetRank> preset;  // not set under srun, where the step has it
};

struct RemoteSpec {
  struct Node {
    config::Host host;  // with the node's workers as its slots
    bool is_local = false;
  };

  struct Discovery {
    std::string command;                                             // for a shell
    std::function<std::vector<Node>(std::string_view output)> read;  // throws UsageError
  };

  bool uses_srun() const { return nodes.empty() && !discovery; }

  std::string id;
  cli::Environment environment;        // the remote launcher's own, for ssh or srun
  std::vector<Node> nodes;             // to reach through ssh
  std::optional<Discovery> discovery;  // which lists those instead
  int node_count = 0;
  std::string ssh_or_srun;  // its path
  std::string ssh_port;
  std::string ssh_identity;
  bool is_inside_step = false;               // as the shell of `srun --pty` is
  bool has_gpus = false;                     // from SLURM
  std::vector<std::string> other_resources;  // that its job asked for on each node, as --gres takes them
  // For the hosts of an elastic job: how long each step of joining may take, and the pause after a failure.
  cli::Duration login_timeout = std::chrono::seconds(60);
  cli::Duration least_cooldown = std::chrono::seconds(10);
  cli::Duration most_cooldown = std::chrono::minutes(5);

  LaunchRequest request;  // what all nodes have in common
  JobSpec first;          // node 0 as it would be here, for the options that the remote launcher heeds too
};

}  // namespace idistrun::job
