// This host's addresses, and the few sockets that the library opens itself.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "runtime/backends/network.hpp"
#include "runtime/base/descriptor.hpp"
#include "runtime/base/loopback.hpp"
#include "runtime/bootstrap/placement.hpp"

namespace idist::detail {

// The address by which other machines most likely reach this one.
std::string outward_address();

// GLOO_SOCKET_IFNAME if set; loopback if the job is on one node; else the address that reaches `master`, if known.
Network choose_network(bool is_one_node, const std::optional<std::string>& master);

// Listens on loopback if the endpoint names it, else on all addresses. Port 0 is replaced by a free one.
Descriptor listen_at(Endpoint& endpoint);

// Sends `request` over a new connection, and returns the reply up to the end of the stream or `limit` bytes.
std::string converse(const Endpoint& endpoint, const std::string& request, std::size_t limit,
                     std::chrono::seconds timeout);

}  // namespace idist::detail
