// Carries a worker's connection to the remote launcher, as reports one way and as frames the other. Each end sends more
// only when the last has been taken, so nothing piles up.
#pragma once

#include <optional>
#include <sstream>
#include <string>

namespace idistrun::control {

struct TunnelPacket {
  enum class Kind : char {
    open = 'o',  // the bytes are the service's letter and the rank, a blank, and the host
    data = 'd',
    taken = 't',
    closed = 'c',
    interrupt = 'i',  // Ctrl-C, for the worker's process
  };

  int node = 0;  // srun copies each frame to every node
  int tunnel = 0;
  Kind kind = Kind::closed;
  std::string bytes;
};

inline std::string encode(const TunnelPacket& packet) {
  return std::to_string(packet.node) + " " + std::to_string(packet.tunnel) + " " + static_cast<char>(packet.kind) +
         "\n" + packet.bytes;
}

inline std::optional<TunnelPacket> decode_packet(const std::string& text) {
  const std::size_t end = text.find('\n');
  std::istringstream fields(text.substr(0, end));
  TunnelPacket packet;
  char kind = 0;
  if (end == std::string::npos || !(fields >> packet.node >> packet.tunnel >> kind)) return std::nullopt;
  packet.kind = static_cast<TunnelPacket::Kind>(kind);
  packet.bytes = text.substr(end + 1);
  return packet;
}

}  // namespace idistrun::control
