// --check: tests this node before each generation, and waits until every other has passed too.
#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <functional>
#include <memory>
#include <optional>

#include "launcher/events/journal.hpp"
#include "launcher/job/worker.hpp"
#include "rendezvous/services/tcpstore/client.hpp"

namespace idistrun::workers {

// Gloo and NCCL connect nodes directly, on ports of their own. So each node opens such a port, and calls some others'.
class Preflight : public std::enable_shared_from_this<Preflight> {
 public:
  using Done = std::function<void(const std::optional<job::StartError>& start_error)>;

  // `done` is called once, and not from inside run().
  Preflight(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, job::RankAssignment assignment,
            events::Journal& journal, Done done);

  void run(const std::string& own_address);

  // Ends the check now, if it is still going on. The port stays open for slower nodes until this is destroyed.
  void finish(const std::optional<job::StartError>& start_error);

 private:
  void report_resources();
  void call(const std::string& listener);
  void pass();

  const job::JobSpec& spec_;
  job::RankAssignment assignment_;
  events::Journal& journal_;
  Done done_;
  boost::asio::ip::tcp::acceptor port_;
  std::shared_ptr<services::StoreClient> store_;
  int unanswered_ = 0;
  std::string reached_;
};

}  // namespace idistrun::workers
