// The shm backend: a c10d::Backend for CPU tensors, on shared memory within a node and on TCP between nodes.
#pragma once

#include <chrono>
#include <vector>

#include "runtime/backends/capabilities.hpp"
#include "runtime/backends/cpu/recent_calls.hpp"
#include "runtime/backends/direct_path.hpp"
#include "runtime/backends/network.hpp"

namespace idist::detail::shm {

inline const Capabilities capabilities{
    .name = "shm", .has_reduce_scatter = true, .overwrites_inputs = false, .needs_shutdown = true};

// Collective among the members of `gloo`, which is kept for rare forms of calls. `ranks` name them in
// errors. Throws idist::Error on all members if any cannot share memory or listen. The direct path lives as long as the
// backend.
std::pair<BackendPointer, DirectPath*> connect(const std::shared_ptr<c10d::Backend>& gloo,
                                               const std::vector<int>& ranks, const Network& network,
                                               std::chrono::milliseconds timeout);

// Those that came through c10d. `backend` must be one that connect() has made.
const RecentCalls& recent_calls(c10d::Backend& backend);
// Whether each is a send, and its peer's position in the group or Envelope::anyone.
std::vector<std::pair<bool, int>> messages_under_way(c10d::Backend& backend);

}  // namespace idist::detail::shm
