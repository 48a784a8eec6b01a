// The shm backend: a c10d::Backend for CPU tensors, on shared memory within a node and on Gloo between nodes.
#pragma once

#include <chrono>
#include <vector>

#include "runtime/backends/capabilities.hpp"
#include "runtime/backends/cpu/recent_calls.hpp"
#include "runtime/backends/direct_path.hpp"

namespace idist::detail::shm {

inline const Capabilities capabilities{
    .name = "shm", .has_reduce_scatter = true, .overwrites_inputs = false, .needs_shutdown = true};

// Connects the leaders by a Gloo of their own, so that one can hang up on the others when its node fails.
using ConnectLeaders = std::function<std::shared_ptr<c10d::Backend>(int rank, int size)>;

// Collective among the members of `gloo`, which is kept for messages and rare collectives. `ranks` name them in
// errors. Throws idist::Error on all members if any cannot share memory. The direct path lives as long as the backend.
std::pair<BackendPointer, DirectPath*> connect(const std::shared_ptr<c10d::Backend>& gloo,
                                               const std::vector<int>& ranks, const ConnectLeaders& connect_leaders,
                                               std::chrono::milliseconds timeout);

// Those that came through c10d. `backend` must be one that connect() has made.
const RecentCalls& recent_calls(c10d::Backend& backend);

}  // namespace idist::detail::shm
