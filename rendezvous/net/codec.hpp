// Membership's messages as JSON. Decoding checks every field, and throws ProtocolError.
#pragma once

#include <string>
#include <string_view>

#include "rendezvous/protocol/messages.hpp"

namespace idistrun::net {

std::string encode(const membership::Message& message);
membership::Message decode(std::string_view payload);

// A cluster state as a registry keeps it, with a version of its own.
std::string encode_entry(const membership::ClusterState& cluster_state);
membership::ClusterState decode_entry(std::string_view text);

}  // namespace idistrun::net
