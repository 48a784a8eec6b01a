// Many agents on one event loop. Each has the launcher's own state machine, sockets and timers, and pretends only to
// have workers.
#include <fmt/format.h>

#include <boost/asio/io_context.hpp>
#include <csignal>
#include <deque>
#include <iostream>
#include <set>
#include <utility>

#include "apps/load/loads.hpp"
#include "launcher/agent/rendezvous_settings.hpp"
#include "launcher/diagnosis/finding.hpp"
#include "rendezvous/protocol/wording.hpp"

namespace idistrun::load {
namespace {

class Crowd {
 public:
  explicit Crowd(job::JobSpec spec) : spec_(std::move(spec)) { spec_.rendezvous.is_host = false; }

  void join(const cli::Setting& count) {
    for (int left = count.integer(1, spec_.rendezvous.max_nodes - others_ - staying_); left > 0; --left) {
      Node& node = nodes_.emplace_back();
      node.host = spec_.hostname = fmt::format("n{}", nodes_.size());
      node.driver.emplace(loop_.get_executor(), agent::driver_settings(spec_), nullptr,
                          net::RendezvousDriver::Handlers{
                              .action = [this, &node](const membership::AgentAction& action) { perform(node, action); },
                              .store_client = [](net::Socket /*unwanted*/) {}});
      node.driver->start();
      ++staying_;
    }
    await_generation();
  }

  // The oldest go, and with them the voters.
  void leave(const cli::Setting& count) {
    for (int left = count.integer(1, staying_ - 1); left > 0; --left) {
      Node& node = nodes_.at(nodes_.size() - staying_--);
      node.may_exit = true;
      ++exiting_;
      node.driver->handle(membership::Interrupt{.signal = SIGTERM});
    }
    await_generation();
  }

  void fail() {
    if (nodes_.empty()) throw cli::UsageError("no agent has joined yet");
    nodes_.back().driver->handle(membership::WorkerFailed{.certain = true});
    end_workers(nodes_.back(), {.exit_code = 1});
    await_generation();
  }

  // How many of the job's nodes are not these agents.
  void expect_others(const cli::Setting& count) { others_ = count.integer(1, spec_.rendezvous.max_nodes - 1); }

  // One of the others is lost, or is about to be.
  void outlive() {
    --others_;
    await_generation();
  }

  void succeed() {
    for (; staying_ > 0; --staying_, ++exiting_) {
      Node& node = nodes_.at(nodes_.size() - staying_);
      node.may_exit = true;
      end_workers(node, {});
    }
    while (exiting_ > 0) loop_.run_one();
  }

 private:
  struct Node {
    std::string host;
    std::optional<net::RendezvousDriver> driver;
    std::optional<membership::NodeAssignment> place;  // while it has workers
    bool may_exit = false;
  };
  struct Generation {
    int number = membership::unstated;
    int node_count = 0;
    std::set<int> node_ranks;
  };

  void await_generation() {
    const int last = latest_.number;
    while (latest_.number == last || latest_.node_count != staying_ + others_ ||
           std::ssize(latest_.node_ranks) != staying_ || exiting_ > 0) {
      loop_.run_one();
    }
  }

  void perform(Node& node, const membership::AgentAction& action) {
    if (const auto* launch = std::get_if<membership::Launch>(&action)) {
      start_workers(node, launch->start);
    } else if (const auto* stop = std::get_if<membership::StopWorkers>(&action)) {
      end_workers(node, {.signal = stop->signal, .stop_signal = stop->signal});
    } else if (const auto* exit = std::get_if<membership::Exit>(&action)) {
      const bool has_left = exit->result.node_only && exit->result.code == 128 + SIGTERM;
      if (!node.may_exit || (exit->result.code != 0 && !has_left)) {
        throw std::runtime_error(
            fmt::format("{} has ended with code {}: {}", node.host, exit->result.code, describe(exit->result)));
      }
      node.driver->close([this] { --exiting_; });
    }
  }

  void start_workers(Node& node, const membership::Start& start) {
    node.place = start.place;
    if (start.generation > latest_.number) latest_ = {start.generation, start.node_count};
    if (start.generation != latest_.number || start.node_count != latest_.node_count ||
        !latest_.node_ranks.insert(start.place.node_rank).second) {
      throw std::runtime_error(fmt::format("{} got node rank {} in generation {}, which contradicts another node",
                                           node.host, start.place.node_rank, start.generation));
    }
  }

  static void end_workers(Node& node, diagnosis::Observation end) {
    const auto place = std::exchange(node.place, std::nullopt);
    if (!place) return;
    diagnosis::Evidence evidence{.host = node.host};
    for (end.rank = place->first_rank; end.rank < place->first_rank + place->workers; ++end.rank) {
      evidence.add(diagnosis::examine(end));
    }
    node.driver->handle(membership::WorkersGone{evidence});
  }

  job::JobSpec spec_;
  boost::asio::io_context loop_{1};
  std::deque<Node> nodes_;
  int staying_ = 0;  // the last of `nodes_`
  int others_ = 1;
  int exiting_ = 0;
  Generation latest_;
};

}  // namespace

void play_agents(const job::JobSpec& spec) {
  Crowd crowd(spec);
  for (std::string line; std::getline(std::cin, line);) {
    const std::string step = line.substr(0, line.find(' '));
    const cli::Setting count{line.substr(std::min(step.size() + 1, line.size())), step};
    const auto began = Clock::now();
    if (step == "join") {
      crowd.join(count);
    } else if (step == "leave") {
      crowd.leave(count);
    } else if (line == "fail") {
      crowd.fail();
    } else if (step == "others") {
      crowd.expect_others(count);
    } else if (line == "outlive") {
      crowd.outlive();
    } else {
      cli::Setting{line, "the step"}.reject("expected join N, leave N, others N, fail or outlive");
    }
    report(step, began);
  }
  const auto began = Clock::now();
  crowd.succeed();
  report("succeed", began);
}

}  // namespace idistrun::load
