// Finds out which members of a group share a node. Names and addresses prove nothing, so each member listens on an
// abstract Unix socket with a random name, and connects to those of the members before it. The first that it reaches,
// as the same user, leads its node, and hands out the node's memory over that connection. Then all tell each other
// how their mesh can reach them.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/backends/cpu/mesh/mesh.hpp"
#include "runtime/backends/cpu/shm/node.hpp"

namespace idist::detail::shm {

// Puts every member's `bytes` into `all`, in order, over the network.
using Gather = std::function<void(const void* own, void* all, std::size_t bytes)>;

struct Neighbourhood {
  std::unique_ptr<Node> node;
  std::shared_ptr<Mesh> mesh;
};

// Collective. `ranks` name the members in messages. If any of them cannot share memory or listen, all throw
// idist::Error.
Neighbourhood meet_neighbours(const std::vector<int>& ranks, int own, const Gather& gather, const Network& network,
                              std::chrono::milliseconds timeout);

}  // namespace idist::detail::shm
