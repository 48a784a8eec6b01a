// Finds out which members of a group share a node. Names and addresses prove nothing, so each member listens on an
// abstract Unix socket with a random name, and connects to those of the members before it. The first that it reaches,
// as the same user, leads its node, and hands out the node's memory over that connection.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/backends/cpu/shm/node.hpp"

namespace idist::detail::shm {

// Puts every member's `bytes` into `all`, in order, over the network.
using Gather = std::function<void(const void* own, void* all, std::size_t bytes)>;

struct Neighbourhood {
  // For each member of the group, the first member on its node.
  std::vector<int> leaders;
  std::unique_ptr<Node> node;
};

// Collective. `ranks` name the members in messages. If any of them cannot share memory, all throw idist::Error.
Neighbourhood meet_neighbours(const std::vector<int>& ranks, int own, const Gather& gather,
                              std::chrono::milliseconds timeout);

}  // namespace idist::detail::shm
