// What a remote launcher is to do: start a launcher on each of the job's nodes, and report for them all.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "launcher/config/hosts.hpp"
#include "launcher/job/launch_request.hpp"
#include "launcher/job/spec.hpp"

namespace idistrun::job {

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
