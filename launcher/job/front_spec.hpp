// What a front is to do: start a launcher on each of the job's nodes, and stand for them all.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "launcher/job/hosts.hpp"
#include "launcher/job/order.hpp"
#include "launcher/job/spec.hpp"

namespace idistrun::job {

struct FrontSpec {
  struct Node {
    Host host;  // with the node's workers as its slots
    bool is_local = false;
  };

  struct Discovery {
    std::string command;                                             // for a shell
    std::function<std::vector<Node>(std::string_view output)> read;  // throws UsageError
  };

  bool uses_srun() const { return nodes.empty() && !discovery; }

  std::string id;
  Environment environment;             // the front's own, for ssh or srun
  std::vector<Node> nodes;             // to reach through ssh
  std::optional<Discovery> discovery;  // which lists those instead
  int node_count = 0;
  std::string carrier;  // the path of ssh or srun
  std::string ssh_port;
  std::string ssh_identity;
  bool is_inside_step = false;               // as the shell of `srun --pty` is
  bool has_gpus = false;                     // from SLURM
  std::vector<std::string> other_resources;  // that its job asked for on each node, as --gres takes them
  // For the hosts of an elastic job: how long each step of joining may take, and the pause after a failure.
  Duration login_timeout = std::chrono::seconds(60);
  Duration least_cooldown = std::chrono::seconds(10);
  Duration most_cooldown = std::chrono::minutes(5);

  Order order;    // what all nodes have in common
  JobSpec first;  // node 0 as it would be here, for the options that the front heeds too
};

// For ssh only.
Order order_for(const FrontSpec& spec, const Host& host, Posting posting);

}  // namespace idistrun::job
