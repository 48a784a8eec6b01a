// Answers Kubernetes' probes and Prometheus over HTTP. It runs on the agent's event loop, so an answer proves that the
// agent still supervises. A connection gets one answer.
#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <functional>
#include <list>
#include <memory>

#include "launcher/events/journal.hpp"
#include "launcher/monitor/metrics.hpp"
#include "rendezvous/net/alarm.hpp"

namespace idistrun::monitor {

// Must live as long as the event loop runs.
class HealthPort {
 public:
  using ReadHeartbeats = std::function<std::vector<diagnosis::Heartbeat>()>;

  HealthPort(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, events::Journal& journal,
             ReadHeartbeats heartbeats);

  // Does nothing unless the user has asked for the port. The job goes on if that cannot be had.
  void open();
  void close();

 private:
  struct Caller;

  void accept();
  void serve(boost::asio::ip::tcp::socket socket);
  void answer(const std::shared_ptr<Caller>& caller);

  const job::JobSpec& spec_;
  events::Journal& journal_;
  ReadHeartbeats heartbeats_;
  boost::asio::ip::tcp::acceptor acceptor_;
  net::Alarm retry_alarm_;
  Metrics metrics_;
  std::list<std::weak_ptr<Caller>> callers_;  // oldest first
};

}  // namespace idistrun::monitor
