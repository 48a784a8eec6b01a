// Seeded schedules of faults. The simulator checks safety in all of them, and each family adds what must come of it.
// IDIST_SIMULATIONS sets their number, and IDIST_SEED picks one.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <csignal>
#include <cstdlib>

#include "tests/scenarios/simulator.hpp"

using namespace simulation;

namespace {

class Schedule {
 public:
  explicit Schedule(unsigned seed) : dice_(seed) {
    const Duration timeout = dice_.below(4) == 0 ? 3s : 20s;
    settings_ = {.seed = seed,
                 .join_timeout = 8 * timeout + 30s,
                 .node_timeout = timeout,
                 .last_call = dice_.below(timeout / 4),
                 .stop_time = dice_.below(5) == 0 ? 2 * timeout : 0s,
                 .latency = timeout / 200,
                 .has_registry = dice_.below(4) == 0};
  }

  // Anything may happen to a job that keeps its size.
  void storm_over_fixed_job() {
    settings_.max_restarts = dice_.below(4);
    make_nodes(equal_nodes(1 + dice_.below(6)));
    const int rotation = dice_.below(count());
    for (Node& node : nodes_) node.hello.node_rank = dice_.below(3) == 0 ? (node.host + rotation) % count() : unstated;
    add_failures();
    Simulator simulator(nodes_, settings_);
    const int faults = dice_.below(4);
    for (int fault = 0; fault < faults; ++fault) strike(simulator, dice_.below(count()), dice_.below(2 * timeout()));
    const auto& ended = simulator.run();
    const bool succeeded =
        std::ranges::any_of(ended, [](const Node& node) { return node.result && node.result->code == 0; });
    for (const Node& node : ended) {
      if (faults == 0) require(node.result->verdict == ended[0].result->verdict, "all nodes have one verdict");
      if (succeeded) require(node.last_evidence.starts_with("fine"), "a success is everyone's");
      for (const Start& start : node.launches) {
        require(node.hello.node_rank == unstated || start.place.node_rank == node.hello.node_rank,
                "stated ranks are kept");
        require(start.restarts == start.generation, "only restarts make generations");
      }
    }
  }

  // And to an elastic one, whose agents are also started again.
  void storm_over_elastic_job() {
    const int hosts = 2 + dice_.below(6), most = 2 + dice_.below(hosts - 1);
    settings_.max_restarts = dice_.below(3);
    settings_.work_end = 3 * timeout();
    settings_.join_timeout = 3 * timeout();
    make_nodes(elastic_nodes(hosts, 1 + dice_.below(most), most));
    settings_.endpoints = 1 + dice_.below(hosts);
    add_failures();
    std::vector<std::pair<int, Duration>> crashes;
    for (int host = 0; host < hosts; ++host) {
      if (dice_.below(5) > 0) continue;
      crashes.emplace_back(host, timeout() / 2 + dice_.below(2 * timeout()));
      nodes_.push_back(successor(nodes_[host], crashes.back().second + 1ms + dice_.below(timeout())));
    }
    Simulator simulator(nodes_, settings_);
    for (const auto& [node, time] : crashes) simulator.crash(node, time);
    for (int faults = dice_.below(6); faults > 0; --faults)
      strike(simulator, dice_.below(count()), dice_.below(3 * timeout()));
    simulator.run();
  }

  void loss_of_any_one_node() {
    const int hosts = (settings_.has_registry ? 2 : 3) + dice_.below(4), most = std::max(2, hosts - dice_.below(2));
    make_nodes(elastic_nodes(hosts, 1 + dice_.below(std::min(most, hosts - 1)), most));
    settings_.stop_time = 0s;
    const Duration when = settled() + dice_.below(timeout() / 4);
    settings_.work_end = when + 4s;
    const int victim = dice_.below(2) == 0 ? 0 : dice_.below(hosts), kind = dice_.below(5);
    if (kind > 1) settings_.work_end += 2 * timeout();
    Simulator simulator(nodes_, settings_);
    if (kind == 0) simulator.crash(victim, when);
    if (kind == 1) simulator.tell(victim, when, Interrupt{SIGTERM});
    if (kind == 2) simulator.power_off(victim, when);
    if (kind == 3) simulator.cut_off(victim, when, 24h);
    if (kind == 4) simulator.pause(victim, when, 20 * timeout());
    for (const Node& node : simulator.run()) {
      if (node.host == victim) continue;
      require(node.result->code == 0 && node.last_evidence.starts_with("fine"), "the others finish the job");
    }
  }

  void short_breaks() {
    const int hosts = 2 + dice_.below(5);
    make_nodes(dice_.below(2) == 0 ? equal_nodes(hosts) : elastic_nodes(hosts, hosts, hosts));
    const Duration when = settled();
    settings_.work_end = when + dice_.below(timeout() + timeout() / 2);
    Simulator simulator(nodes_, settings_);
    for (int faults = 1 + dice_.below(3); faults > 0; --faults) {
      const Duration begin = dice_.below(2) == 0 ? 0ms : dice_.below(timeout() / 2);
      disturb(simulator, dice_.below(hosts), when + begin,
              timeout() - begin - 1ms - (dice_.below(2) == 0 ? 0ms : dice_.below(timeout() / 3)));
    }
    for (const Node& node : simulator.run()) {
      require(node.result->code == 0 && node.launches.size() == 1 && node.signals.empty(),
              "a short break costs nothing");
    }
  }

  void long_breaks_that_heal() {
    const int hosts = 2 + dice_.below(5);
    make_nodes(elastic_nodes(hosts, 1 + dice_.below(hosts), hosts));
    settings_.stop_time = 0s;
    const Duration when = settled();
    settings_.work_end = when + 7 * timeout() + 15s;
    Simulator simulator(nodes_, settings_);
    for (int faults = 1 + dice_.below(4); faults > 0; --faults) {
      disturb(simulator, dice_.below(hosts), when + dice_.below(2 * timeout()), dice_.below(2 * timeout()));
    }
    for (const Node& node : simulator.run()) {
      require(node.result->code == 0 && node.launches.back().node_count == hosts,
              "once healed, all finish the job together");
      require(node.launches.back().restarts == 0, "regrouping costs no restart");
    }
  }

 private:
  int count() const { return static_cast<int>(nodes_.size()); }
  Duration timeout() const { return settings_.node_timeout; }
  // When every node is in the job.
  Duration settled() const { return timeout() / 2 + 10s; }

  void make_nodes(std::vector<Node> nodes) {
    nodes_ = std::move(nodes);
    for (Node& node : nodes_) {
      node.hello.workers = 1 + dice_.below(8);
      node.starts_at = dice_.below(timeout() / 4);
    }
  }

  void add_failures() {
    using enum Fate::Kind;
    for (Node& node : nodes_) {
      for (int generation = 0; generation <= settings_.max_restarts; ++generation) {
        const Fate::Kind kind = dice_.below(5) > 0 ? succeed : dice_.below(2) == 0 ? fail : lose_connection;
        node.fates.push_back({kind, dice_.below(timeout()) + (kind == succeed ? settings_.work_end : 0s)});
      }
    }
  }

  // A fault that passes.
  void disturb(Simulator& simulator, int node, Duration when, Duration length) {
    const int host = nodes_[node].host, other = nodes_[dice_.below(count())].host;
    switch (dice_.below(7)) {
      case 0:
        return simulator.cut(host, Network::anywhere, when, length);
      case 1:
        return simulator.cut(Network::anywhere, host, when, length);
      case 2:
        return simulator.cut(host, other, when, length);
      case 3:
        return simulator.pause(node, when, length);
      case 4:
        simulator.reset_lines(node, when + dice_.below(length));
        return simulator.cut_off(host, when, dice_.below(2) == 0 ? length : 0s);
      case 5:
        return split(simulator, when, length);
      default:
        return simulator.cut_off(host, when, length);
    }
  }

  void split(Simulator& simulator, Duration when, Duration length) {
    const int sides = dice_.below(1 << 8);
    for (int from = 0; from < 8; ++from) {
      for (int to = 0; to < 8; ++to) {
        if ((sides >> from & 1) != (sides >> to & 1)) simulator.cut(from, to, when, length);
      }
    }
  }

  void strike(Simulator& simulator, int node, Duration when) {
    switch (dice_.below(10)) {
      case 0:
        return simulator.crash(node, when);
      case 1:
        return simulator.power_off(node, when);
      case 2:
        return simulator.tell(node, when, Interrupt{dice_.below(4) == 0 ? SIGINT : SIGTERM});
      case 3:
        return simulator.tell(node, when, Notify{SIGUSR1});
      default:
        return disturb(simulator, node, when, dice_.below(3 * timeout()));
    }
  }

  Agenda dice_;
  Simulator::Settings settings_;
  std::vector<Node> nodes_;
};

void run_schedules(unsigned percent, void (Schedule::*family)()) {
  const char* number = std::getenv("IDIST_SIMULATIONS");
  const char* chosen = std::getenv("IDIST_SEED");
  const unsigned first = chosen ? std::strtoul(chosen, nullptr, 10) : 0;
  const unsigned count = chosen ? 1 : (number ? std::strtoul(number, nullptr, 10) : IDIST_SCHEDULES) * percent / 100;
  for (unsigned seed = first; seed < first + count; ++seed) {
    INFO("IDIST_SEED=" << seed);
    REQUIRE_NOTHROW((Schedule(seed).*family)());
  }
}

}  // namespace

TEST_CASE("storms over a job that keeps its size") { run_schedules(20, &Schedule::storm_over_fixed_job); }
TEST_CASE("storms over an elastic job") { run_schedules(35, &Schedule::storm_over_elastic_job); }
TEST_CASE("the loss of any one node") { run_schedules(20, &Schedule::loss_of_any_one_node); }
TEST_CASE("short breaks") { run_schedules(15, &Schedule::short_breaks); }
TEST_CASE("long breaks that heal") { run_schedules(10, &Schedule::long_breaks_that_heal); }
