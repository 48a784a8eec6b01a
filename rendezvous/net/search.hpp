// Finds the coordinator, or finds that this node is it. Goes on until one of the two, so any start order works.
#pragma once

#include <boost/asio/any_io_executor.hpp>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "rendezvous/net/framed_socket.hpp"
#include "rendezvous/net/listener.hpp"

namespace idistrun::net {

struct SearchPlan {
  enum class Hosting {
    alone,           // a job of one node, on loopback unless `host` says otherwise
    alone_any_port,  // the same, but moves to a free port if another launcher has this one
    if_owner,        // the node that owns the address listens
    if_called,       // the same, but also listens in case the address is forwarded to this node
    always,
    never,
  };

  std::string host;
  int port = 0;
  Hosting hosting = Hosting::alone;
  std::string own_hostname;
  Secret secret;

  // With either, no one endpoint is sure to be the job's, and only the greeting tells which is.
  std::vector<std::string> more_hosts;
  std::vector<int> more_ports;

  // The rest of a list, any of which leads to the job.
  std::vector<std::pair<std::string, int>> more_endpoints;

  // Where a port of this node listens. Empty for everywhere.
  std::string own_address() const;
  bool is_alone() const { return hosting == Hosting::alone || hosting == Hosting::alone_any_port; }
  bool is_guess() const { return !more_hosts.empty() || !more_ports.empty(); }
};

struct SearchHandlers {
  std::function<void(const std::string& status)> progress;
  std::function<void(Listener listener, int endpoint)> listening;  // its place in the list, or -1
  std::function<void(Greeted greeted)> connected;
  std::function<void(const std::string& reason)> failed;
};

// Calls exactly one of the last three handlers, from the event loop. Each `turn` calls another endpoint first.
void search(const boost::asio::any_io_executor& executor, SearchPlan plan, int turn, SearchHandlers handlers);

}  // namespace idistrun::net
