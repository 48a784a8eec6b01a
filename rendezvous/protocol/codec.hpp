// Messages and registry entries as JSON text. Decoding checks every field, and throws ProtocolError.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "rendezvous/protocol/messages.hpp"

namespace idistrun::membership {

struct ProtocolError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

std::string encode(const Message& message);
Message decode(std::string_view payload);

// A cluster state as a registry keeps it. This format is stored, and stays while the protocol between agents changes.
std::string encode_entry(const ClusterState& state);
ClusterState decode_entry(std::string_view text);

// What the Python hook says of its process.
SelfReport decode_self_report(std::string_view text);

}  // namespace idistrun::membership
