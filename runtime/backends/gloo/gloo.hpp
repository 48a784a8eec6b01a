// LibTorch's Gloo backend.
#pragma once

#include <chrono>

#include "runtime/backends/c10d_fwd.hpp"
#include "runtime/backends/capabilities.hpp"
#include "runtime/backends/network.hpp"

namespace idist::detail {

inline const Capabilities gloo_capabilities{
    .name = "gloo", .staged_device = c10::kCUDA, .can_interrupt_waits = true, .reports_closed_peers = true};

// Returns once this rank is connected to all the others.
BackendPointer make_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, const Network& network,
                         std::chrono::milliseconds timeout);

}  // namespace idist::detail
