#include "launcher/tunnel/tunnels.hpp"

#include <fmt/format.h>
#include <sys/socket.h>

#include <boost/asio/write.hpp>

#include "launcher/process/descriptor.hpp"

namespace idistrun::tunnel {
namespace {

using PacketKind = control::TunnelPacket::Kind;

constexpr std::size_t packet_limit = std::size_t{256} << 10;

}  // namespace

void Tunnels::open(int node, Visitor visitor) {
  End end{0, node, next_tunnel_++, std::move(visitor.socket), std::move(visitor.held), std::move(visitor.interrupt)};
  tell(end, PacketKind::open, fmt::format("{}{} {}", static_cast<char>(visitor.wants), visitor.rank, visitor.host));
  add(std::move(end));
}

std::optional<Visitor> Tunnels::hear(int process, const control::TunnelPacket& packet) {
  if (packet.kind == PacketKind::open) {
    Visitor visitor{Socket(executor_)};
    End end{process, packet.node, packet.tunnel, Socket(executor_)};
    char wants = 0;
    std::istringstream(packet.bytes) >> wants >> visitor.rank >> visitor.host;
    visitor.wants = static_cast<Visitor::Wants>(wants);
    process::Pipe pair = process::open_socket_pair(SOCK_STREAM);
    visitor.socket.assign({}, pair.read_end.release());
    end.socket.assign({}, pair.write_end.release());
    visitor.interrupt = [this, process, node = packet.node, tunnel = packet.tunnel] {
      if (ends_.contains({process, node, tunnel})) send_(process, {node, tunnel, PacketKind::interrupt});
    };
    add(std::move(end));
    return visitor;
  }
  const auto found = ends_.find({process, packet.node, packet.tunnel});
  if (found == ends_.end()) return std::nullopt;
  const std::shared_ptr<End> end = found->second;
  if (packet.kind == PacketKind::taken) {
    read(end);
  } else if (packet.kind == PacketKind::interrupt) {
    if (end->interrupt) end->interrupt();
  } else if (packet.kind == PacketKind::data) {
    end->incoming = packet.bytes;
    // If this fails, the next read tells of the end.
    boost::asio::async_write(end->socket, boost::asio::buffer(end->incoming),
                             [this, end](auto /*error*/, auto /*size*/) {
                               if (end->socket.is_open()) tell(*end, PacketKind::taken);
                             });
  } else {
    close(*end);
  }
  return std::nullopt;
}

void Tunnels::close_all(int process) {
  for (const auto& [_, end] : std::map(ends_)) {
    if (end->process == process) close(*end);
  }
}

void Tunnels::add(End end) {
  const auto added = std::make_shared<End>(std::move(end));
  ends_[{added->process, added->node, added->tunnel}] = added;
  read(added);
}

void Tunnels::read(const std::shared_ptr<End>& end) {
  end->socket.async_wait(Socket::wait_read, [this, end](boost::system::error_code /*error*/) {
    if (!end->socket.is_open()) return;
    std::string bytes(packet_limit, '\0');
    const ssize_t size = recv(end->socket.native_handle(), bytes.data(), bytes.size(), MSG_DONTWAIT);
    if (size < 0 && errno == EAGAIN) return read(end);
    if (size > 0) return tell(*end, PacketKind::data, bytes.substr(0, size));
    tell(*end, PacketKind::closed);
    close(*end);
  });
}

void Tunnels::tell(const End& end, PacketKind kind, std::string bytes) {
  send_(end.process, {end.node, end.tunnel, kind, std::move(bytes)});
}

void Tunnels::close(End& end) {
  end.socket.close();
  end.held.reset();
  ends_.erase({end.process, end.node, end.tunnel});
}

}  // namespace idistrun::tunnel
