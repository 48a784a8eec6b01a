// Runs an agent's membership state machine on real ports, connections and a registry.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "rendezvous/membership/participant.hpp"
#include "rendezvous/net/alarm.hpp"
#include "rendezvous/net/connections.hpp"
#include "rendezvous/net/port.hpp"
#include "rendezvous/net/search.hpp"
#include "rendezvous/registry/registry.hpp"

namespace idistrun::net {

// Must live as long as the event loop runs.
class RendezvousDriver {
 public:
  struct Settings {
    SearchPlan search;
    membership::Config membership;     // without the peer port, which is opened here
    bool has_peer_port = false;        // a port of the kernel's choosing, at which the other agents can always call
    bool expects_node_0_here = false;  // so that if no launcher turns up soon, the address must be wrong
  };
  // An event that a handler causes waits its turn, so the machine's actions are performed in its order.
  struct Handlers {
    std::function<void(const membership::AgentAction& action)> action;
    std::function<void(Socket socket)> store_client;
  };

  // `registry` may be null.
  RendezvousDriver(const boost::asio::any_io_executor& executor, Settings settings,
                   std::unique_ptr<registry::Registry> registry, Handlers handlers);

  // The time limit has been running since the constructor. All other waits begin here.
  void start();
  void handle(membership::Event event);
  // Where the store's clients can call this agent. It opens a port if it has none.
  int store_port();
  // Calls `done` once no other node needs this one. Unless the machine has asked to exit, that is at once.
  void close(std::function<void()> done);

 private:
  void perform(const membership::Search& action);
  void perform(const membership::Dial& action);
  void perform(const membership::Send& action) { connections_.send(action.connection, action.message); }
  void perform(const membership::HangUp& action) { connections_.hang_up(action.connection); }
  void perform(const membership::Exchange& action);
  void perform(const membership::TakePort& action);
  void perform(const membership::LeavePortToRank0& action);
  void perform(const membership::Retire& action);
  void perform(const membership::AgentAction& action);

  std::string loopback() const;
  std::unique_ptr<Port> open_port(Listener listener);
  int peer_port();
  void take_job_port(Listener listener, int endpoint);
  void give_up_on_node_0();
  void on_connection(membership::Event event);
  void on_exchanged(const registry::ExchangeResult& outcome);
  void fail(const std::string& reason);

  boost::asio::any_io_executor executor_;
  Settings settings_;
  Alarm::Time made_ = Alarm::Time::clock::now();
  std::unique_ptr<registry::Registry> registry_;
  Handlers handlers_;
  Connections connections_;
  Alarm alarm_;
  Alarm node_0_alarm_;
  std::optional<membership::Participant> machine_;
  std::deque<membership::Event> events_;

  std::unique_ptr<Port> peer_port_;
  std::unique_ptr<Port> job_port_;
  std::optional<membership::Listening> listening_;
  std::optional<membership::Found> found_;
  int searches_ = 0;

  bool has_exchanged_ = false;
  bool has_exited_ = false;
  bool is_retired_ = false;
  std::function<void()> closed_;
};

}  // namespace idistrun::net
