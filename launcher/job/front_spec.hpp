// What a front is to do: start a launcher on each of the job's nodes, and stand for them all.
#pragma once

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

  std::string id;
  Environment environment;  // the front's own, for ssh or srun
  std::vector<Node> nodes;  // to reach through ssh; empty for srun
  int node_count = 0;
  std::string carrier;  // the path of ssh or srun
  std::string ssh_port;
  std::string ssh_identity;
  bool is_inside_step = false;  // as the shell of `srun --pty` is

  Order order;    // what all nodes have in common
  JobSpec first;  // node 0 as it would be here, for the options that the front heeds too
};

// `hosts` are the ways from node `index` to node 0. For ssh only.
Order order_for(const FrontSpec& spec, int index, std::vector<std::string> hosts);

}  // namespace idistrun::job
