// --check: tests this node before each generation, and waits until every other has passed too.
#pragma once

#include <fmt/format.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "launcher/events/journal.hpp"
#include "launcher/job/worker.hpp"
#include "rendezvous/services/tcpstore/client.hpp"
#include "runtime/base/exit_codes.hpp"

namespace idistrun::workers {

// Gloo and NCCL connect nodes directly, on ports of their own. So each node opens such a port, and calls some others'.
class Preflight : public std::enable_shared_from_this<Preflight> {
 public:
  using Done = std::function<void(const std::optional<job::StartError>& start_error)>;

  // `done` is called once, and not from inside run().
  Preflight(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, job::RankAssignment assignment,
            events::Journal& journal, Done done)
      : spec_(spec), assignment_(std::move(assignment)), journal_(journal), done_(std::move(done)), port_(executor) {}

  // The store's handlers need no owner of their own, since finish() closes it.
  void run(const std::string& own_address) {
    report_resources();
    const Tcp::endpoint endpoint(boost::asio::ip::make_address(own_address), 0);
    port_.open(endpoint.protocol());
    port_.bind(endpoint);
    port_.listen();
    store_ = services::StoreClient::connect(port_.get_executor(), assignment_.store_address, assignment_.store_port,
                                            [this](const std::string& reason) { finish(failed_check(reason)); });
    store_->set(fmt::format("check/{}", assignment_.node_rank),
                fmt::format("{} {} {}", own_address, port_.local_endpoint().port(), spec_.hostname));
    store_->barrier("check/listening", assignment_.node_count, [this] {
      const int count = unanswered_ = std::min(nodes_called, assignment_.node_count - 1);
      if (count == 0) pass();
      for (int step = 1; step <= count; ++step) {
        store_->get(fmt::format("check/{}", (assignment_.node_rank + step) % assignment_.node_count),
                    [this](const std::string& listener) { call(listener); });
      }
    });
  }

  // Ends the check now, if it is still going on. The port stays open for slower nodes until this is destroyed.
  void finish(const std::optional<job::StartError>& start_error) {
    if (!done_) return;
    store_->close();
    std::exchange(done_, nullptr)(start_error);
  }

 private:
  using Tcp = boost::asio::ip::tcp;

  // All others in a small job, and a cost that stays linear in a large one.
  static constexpr int nodes_called = 8;
  static constexpr std::chrono::seconds call_timeout{10};
  static constexpr std::uint64_t scarce_shared_mebibytes = 256;

  static job::StartError failed_check(const std::string& reason) {
    return {idist::exit_codes::launcher_failure, "--check failed: " + reason};
  }

  void report_resources() {
    struct statvfs space{};
    const std::uint64_t mebibytes = statvfs("/dev/shm", &space) == 0 ? space.f_bavail * space.f_frsize >> 20 : 0;
    const int gpus = spec_.check->gpus;
    journal_.inform(fmt::format("check: {} is present; GPUs: {}, workers: {}; {} MiB of shared memory free",
                                spec_.check->program, gpus, spec_.workers, mebibytes));
    if (gpus > 0 && gpus < spec_.workers) {
      journal_.warn("check: there are fewer GPUs than workers, which NCCL refuses; try --nproc-per-node gpu");
    }
    if (mebibytes < scarce_shared_mebibytes) {
      journal_.warn(
          "check: that is little shared memory for NCCL and data loaders; enlarge /dev/shm, as by --shm-size");
    }
  }

  void call(const std::string& listener) {
    std::vector<std::string> words = cli::split(listener, ' ');
    words.resize(3);
    boost::system::error_code error;
    const Tcp::endpoint endpoint(boost::asio::ip::make_address(words[0], error),
                                 cli::parse_integer(words[1], 1, 65535).value_or(0));
    if (error) return finish(failed_check("another node's address is malformed"));

    const auto socket = std::make_shared<Tcp::socket>(port_.get_executor());
    const auto timeout = std::make_shared<boost::asio::steady_timer>(port_.get_executor(), call_timeout);
    timeout->async_wait([socket](boost::system::error_code ignored) { socket->close(ignored); });
    socket->async_connect(endpoint, [this, self = shared_from_this(), timeout,
                                     words](boost::system::error_code failure) {
      if (!done_) return;
      if (failure) {
        const std::string reason = failure == boost::asio::error::operation_aborted ? "no answer" : failure.message();
        return finish(failed_check(
            fmt::format("cannot reach {} at {}, port {}: {}; workers need all ports open between the nodes", words[2],
                        words[0], words[1], reason)));
      }
      reached_ += (reached_.empty() ? "" : ", ") + words[2];
      if (--unanswered_ == 0) pass();
    });
  }

  void pass() {
    if (!reached_.empty()) journal_.inform(fmt::format("check: {} reaches {}", assignment_.interface, reached_));
    store_->barrier("check/passed", assignment_.node_count, [this] { finish(std::nullopt); });
  }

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
