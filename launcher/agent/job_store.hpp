// This node's part in the workers' store, which node 0 serves: scripts take MASTER_ADDR for rank 0's machine.
//
// In each generation the other nodes ask node 0 where its store is, and start their workers only when it has answered.
// So no worker reaches the store of an earlier generation. The answer has what else the workers must agree on: the
// port for JAX, and on TPUs the address of every node.
#pragma once

#include <boost/asio/any_io_executor.hpp>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "launcher/agent/jax_port.hpp"
#include "launcher/job/spec.hpp"
#include "launcher/job/worker.hpp"
#include "rendezvous/net/alarm.hpp"
#include "rendezvous/net/store_gate.hpp"
#include "rendezvous/protocol/effects.hpp"
#include "rendezvous/services/tcpstore/server.hpp"

namespace idistrun::agent {

class MasterName;

// Must live as long as the event loop runs.
class JobStore {
 public:
  struct Handlers {
    std::function<int()> port;  // at which this agent takes the store's clients
    std::function<void(membership::Note)> send;
    std::function<void(const std::string&)> warn;
  };
  using Ready = std::function<void(const job::RankAssignment& assignment)>;

  JobStore(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, Handlers handlers);

  // Calls `ready` once, perhaps at once, with the addresses filled in.
  void begin(const membership::Launch& launch, job::RankAssignment assignment, Ready ready);
  // Calls `ready` now if it is still owed, with the best addresses known. Returns whether it was.
  bool stop_waiting();

  void accept(net::Socket socket) { gate_.accept(std::move(socket)); }
  void hear(const membership::Note& note);
  void close();

 private:
  using Location = membership::StoreLocation;

  void ask();
  membership::StoreRequest own_request() const;
  void take_request(int node_rank, const membership::StoreRequest& request);
  void answer(int node_rank);
  void take(const Location& location);
  std::vector<std::string> names_for(const Location& location) const;
  void take_name(const std::optional<std::string>& name);

  boost::asio::any_io_executor executor_;
  const job::JobSpec& spec_;
  Handlers handlers_;
  std::optional<services::StoreServer> server_;
  net::StoreGate gate_;
  net::Alarm alarm_;
  membership::Launch launch_;
  job::RankAssignment assignment_;
  Ready ready_;
  bool has_location_ = false;
  JaxPort jax_port_;
  std::string session_;
  std::map<int, membership::StoreRequest> requests_;  // by node rank
  std::shared_ptr<MasterName> naming_;
};

}  // namespace idistrun::agent
