// An agent's connections to other launchers and to itself, by number. What happens on them becomes events.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "rendezvous/net/dial.hpp"
#include "rendezvous/protocol/effects.hpp"

namespace idistrun::net {

// Must live as long as the event loop runs. A connection that has been hung up causes no more events.
class Connections {
 public:
  using ConnectionId = membership::ConnectionId;

  Connections(boost::asio::any_io_executor executor, Secret secret, std::function<void(membership::Event)> deliver);

  // Gives the connection a number, without an event.
  ConnectionId adopt(Greeted greeted);
  void call(ConnectionId connection, const std::string& hosts, int port);
  void call_self(ConnectionId connection, const membership::Route& route);
  void send(ConnectionId connection, const membership::Message& message);
  void hang_up(ConnectionId connection);
  // Calls `done` once those that were hung up on have done the same, or have had long enough to.
  void drain(std::function<void()> done);

 private:
  struct Connection {
    std::shared_ptr<Dialling> dialling;
    std::shared_ptr<FramedSocket> socket;
    std::optional<ConnectionId> other_end;  // in this process
    membership::Route route;
  };

  void open(ConnectionId connection, Greeted greeted);
  void post(ConnectionId connection, membership::Event event);
  void forget(ConnectionId connection);

  boost::asio::any_io_executor executor_;
  Secret secret_;
  std::function<void(membership::Event)> deliver_;
  std::map<ConnectionId, Connection> connections_;
  std::map<ConnectionId, std::shared_ptr<FramedSocket>> closing_;
  ConnectionId last_adopted_ = 1;
  std::function<void()> drained_;
};

}  // namespace idistrun::net
