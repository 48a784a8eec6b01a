// Both ends of launcher/control/tunnel.hpp.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "launcher/control/tunnel.hpp"
#include "launcher/tunnel/visitor.hpp"

namespace idistrun::tunnel {

// Must live as long as the event loop runs.
class Tunnels {
 public:
  // A `process` is the remote launcher's ssh or srun, which leads to the node. On a node it is 0.
  using Send = std::function<void(int process, const control::TunnelPacket& packet)>;

  Tunnels(boost::asio::any_io_executor executor, Send send) : executor_(std::move(executor)), send_(std::move(send)) {}

  void open(int node, Visitor visitor);
  // Returns the visitor if the other end has opened a tunnel.
  std::optional<Visitor> hear(int process, const control::TunnelPacket& packet);
  void close_all(int process);

 private:
  struct End {
    int process = 0;
    int node = 0;
    int tunnel = 0;
    Socket socket;
    std::shared_ptr<void> held;
    std::function<void()> interrupt;  // at the worker's end
    std::string incoming;
  };

  void add(End end);
  void read(const std::shared_ptr<End>& end);
  void tell(const End& end, control::TunnelPacket::Kind kind, std::string bytes = {});
  void close(End& end);

  boost::asio::any_io_executor executor_;
  Send send_;
  std::map<std::tuple<int, int, int>, std::shared_ptr<End>> ends_;  // by process, node and tunnel
  int next_tunnel_ = 0;
};

}  // namespace idistrun::tunnel
