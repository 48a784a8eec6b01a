// A member's line to the coordinator, whether that runs in this process or on another node.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "rendezvous/membership/member.hpp"
#include "rendezvous/net/hub.hpp"
#include "rendezvous/net/search.hpp"

namespace idistrun::net {

// Where this node's workers find the store, and from which of its addresses they reach the other nodes.
struct Directions {
  std::string store_address;
  int store_port = 0;
  std::string own_address;
};

// Must live as long as the event loop runs. No handler is called from inside a call to the uplink, except `done`.
class Uplink {
 public:
  struct Handlers {
    std::function<void(const membership::Member::Event& event)> event;
    std::function<void(const std::string& reason)> failed;
    std::function<void(const std::string& text)> warn;
    std::function<void(const std::string& host, int workers)> joined;
    std::function<void()> open_store;
    std::function<void(Socket socket)> store_client;
  };

  Uplink(boost::asio::any_io_executor executor, Meeting meeting, Hub::Config hub_config, Handlers handlers);

  // Drops the line, if there is one, and looks for the coordinator.
  void search();
  void send(const membership::ToCoordinator& message);
  void close(std::function<void()> done);

  Directions directions(const membership::Start& start) const;

 private:
  void become_coordinator(Listener listener);
  void become_member(Greeted greeted);

  boost::asio::any_io_executor executor_;
  Meeting meeting_;
  Hub::Config hub_config_;
  Handlers handlers_;
  std::unique_ptr<Hub> hub_;
  std::shared_ptr<Channel> channel_;
  std::chrono::milliseconds search_pause_{0};
  Directions connection_;  // by the line alone, before the coordinator has told us more
};

}  // namespace idistrun::net
