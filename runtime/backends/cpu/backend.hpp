// The shm backend: a c10d::Backend for CPU tensors. docs/reference/shared-memory.md describes it.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include "runtime/backends/cpu/engine.hpp"

namespace idist::detail::shm {

using ConnectGloo = std::function<c10::intrusive_ptr<c10d::Backend>(int rank, int size)>;

struct Connection {
  std::shared_ptr<c10d::Backend> backend;
  // For callers that cannot spare the microsecond that a c10d::Work costs. It closes with the backend.
  std::shared_ptr<Engine> engine;
};

// Collective among the members of `gloo`, which is kept for messages and rare collectives. `ranks` name them in
// errors. Throws idist::Error on all members if any cannot share memory.
Connection connect(const std::shared_ptr<c10d::Backend>& gloo, const std::vector<int>& ranks,
                   const ConnectGloo& connect_leaders, std::chrono::milliseconds timeout);

}  // namespace idist::detail::shm
