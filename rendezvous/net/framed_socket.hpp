// Frames over a socket whose greetings have been exchanged.
#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <functional>
#include <memory>
#include <string>

#include "rendezvous/net/framing.hpp"
#include "rendezvous/protocol/effects.hpp"

namespace idistrun::net {

using Socket = boost::asio::ip::tcp::socket;

// Its addresses are empty if the connection has broken.
membership::Route route_of(const Socket& socket);

struct Greeted {
  Socket socket;
  Framing framing;
};

class FramedSocket : public std::enable_shared_from_this<FramedSocket> {
 public:
  struct Handlers {
    std::function<void(const std::string& payload)> frame;  // may throw ProtocolError
    std::function<void(const std::string& how, membership::Closed::Kind kind)> closed;
  };

  // Handlers are called from the event loop only, never from inside a call to the socket.
  static std::shared_ptr<FramedSocket> open(Greeted greeted, Handlers handlers);

  FramedSocket(Greeted greeted, Handlers handlers);

  void send(const std::string& payload);

  // For a connection that stays idle: keeps it in the tables of routers, and finds out when the other end has forgotten
  // it.
  void keep_alive();

  // Delivers no more frames, and closes our side once all has been sent. `closed` follows when the peer does the same.
  // Closing outright would answer the peer's next heartbeat with a reset, which can discard our last frame.
  void finish();

  // No handler is called after this.
  void abort();

 private:
  void read();
  void write();
  void fail(const std::string& how, membership::Closed::Kind kind = membership::Closed::Kind::broken);

  Socket socket_;
  Framing framing_;
  Handlers handlers_;
  std::string outbox_;
  boost::system::error_code write_error_;
  bool finishing_ = false;
};

}  // namespace idistrun::net
