// Runs the coordinator's state machine on real connections, and guards the way to the store.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "rendezvous/membership/coordinator.hpp"
#include "rendezvous/net/alarm.hpp"
#include "rendezvous/net/port.hpp"

namespace idistrun::net {

// Must live as long as the event loop runs.
class Hub {
 public:
  struct Config {
    membership::Coordinator::Config coordinator;
    std::string secret;
    std::vector<std::string> store_networks;  // that may reach the store besides the job's nodes
  };
  struct Handlers {
    std::function<void(const membership::ToMember& message)> to_local_member;
    std::function<void()> open_store;
    std::function<void(Socket socket)> store_client;
    std::function<void(const std::string& text)> warn;
    std::function<void(const std::string& host, int workers)> joined;
  };

  Hub(Listener listener, Config config, Handlers handlers);

  void hear_local_member(const membership::ToCoordinator& message);

  // Calls `done` once the other nodes have taken their last message and hung up, or have had long enough to.
  void close(std::function<void()> done);

 private:
  using Coordinator = membership::Coordinator;

  void accept_launcher(Greeted greeted, const std::string& first_payload);
  void accept_store_client(Socket socket);
  void forget(membership::PeerId peer);
  void step(const Coordinator::Event& event);
  void perform(const Coordinator::Send& action);
  void perform(const Coordinator::Disconnect& action);
  void perform(const Coordinator::OpenStore& action);
  void perform(const Coordinator::ReleasePort& action);
  void perform(const Coordinator::NoteJoin& action);
  void perform(const membership::Warn& action);

  boost::asio::any_io_executor executor_;
  Handlers handlers_;
  std::vector<std::string> store_networks_;
  Coordinator coordinator_;
  Alarm alarm_;
  Port port_;
  std::map<membership::PeerId, std::shared_ptr<Channel>> channels_;
  membership::PeerId last_peer_ = membership::local_peer;
  std::optional<std::set<std::string>> node_addresses_;  // set once there is a store
  bool warned_of_outsider_ = false;
  bool closing_ = false;
  std::function<void()> closed_;
};

}  // namespace idistrun::net
