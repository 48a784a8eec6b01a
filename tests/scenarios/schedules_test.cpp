// Seeded schedules of faults. The simulator checks safety in all of them, and each family adds what must come of it.
// IDIST_SIMULATIONS sets their number, and IDIST_SEED picks one.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <csignal>
#include <cstdlib>
#include <set>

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
                 .has_registry = dice_.below(4) == 0,
                 .restart_policy = {.longest_pause = 10s}};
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
      if (faults == 0) require(node.verdict() == ended[0].verdict(), "all nodes have one verdict");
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
    // A newcomer cannot tell a job that refuses it, and has lost the registry, from one that was killed.
    has_firewalls_ = !settings_.has_registry;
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
    const int victim = dice_.below(2) == 0 ? 0 : dice_.below(hosts), kind = dice_.below(kinds_of_loss);
    if (kind > 1) settings_.work_end += 2 * timeout();
    Simulator simulator(nodes_, settings_);
    lose(simulator, victim, when, kind);
    require_finished_without(simulator.run(), {victim});
  }

  // Any two of five or more, and with a registry all but one.
  void losses_close_together() {
    const int hosts = (settings_.has_registry ? 3 : 5) + dice_.below(3);
    const std::set<int> victims = some_hosts(hosts, settings_.has_registry ? 2 + dice_.below(hosts - 2) : 2);
    make_nodes(elastic_nodes(hosts, 1 + dice_.below(hosts - static_cast<int>(victims.size())), hosts - dice_.below(2)));
    settings_.stop_time = 0s;
    settings_.work_end = settled() + 4 * timeout();
    const Duration spread = dice_.below(3) == 0 ? 2 * timeout() : dice_.below(30) * settings_.latency;
    Simulator simulator(nodes_, settings_);
    for (const int victim : victims) {
      lose(simulator, victim, settled() + dice_.below(spread), dice_.below(2) == 0 ? 0 : dice_.below(kinds_of_loss));
    }
    require_finished_without(simulator.run(), victims);
  }

  void any_number_of_leavers() {
    const int hosts = 2 + dice_.below(6);
    const std::set<int> leavers = some_hosts(hosts, 1 + dice_.below(hosts - 1));
    make_nodes(elastic_nodes(hosts, 1, std::max(2, hosts - dice_.below(2))));
    settings_.stop_time = 0s;
    settings_.work_end = settled() + 15s;
    const Duration spread = dice_.below(2) == 0 ? 10s : dice_.below(10) * settings_.latency;
    Simulator simulator(nodes_, settings_);
    for (const int leaver : leavers) simulator.tell(leaver, settled() + dice_.below(spread), Interrupt{SIGTERM});
    require_finished_without(simulator.run(), leavers);
  }

  // The smaller side has a minority of the voter set, or else no way to the registry.
  void partition_for_good() {
    const int hosts = 3 + dice_.below(5);
    const int most_cut_off = settings_.has_registry ? hosts - 1 : hosts < 5 ? 1 : 2;
    const std::set<int> cut_off = some_hosts(hosts, 1 + dice_.below(most_cut_off));
    make_nodes(elastic_nodes(hosts, 1, hosts));
    settings_.work_end = settled() + 2 * timeout();
    const bool rejects = dice_.below(2) == 0;
    Simulator simulator(nodes_, settings_);
    for (const int host : cut_off) {
      simulator.cut(host, Network::registry, settled(), 24h);
      for (int other = 0; other < hosts; ++other) {
        if (!cut_off.contains(other)) part(simulator, host, other, settled(), 24h, rejects);
      }
    }
    const auto& ended = simulator.run();
    require_finished_without(ended, cut_off);
    for (const int host : cut_off) require(ended[host].result->code != 0, "the other side gives up");
  }

  // For as long as a registry keeps its entry.
  void suspension_of_all_nodes() {
    const int hosts = 2 + dice_.below(5);
    make_nodes(elastic_nodes(hosts, hosts, hosts));
    const Duration length = 2 * timeout() + dice_.below(5 * timeout()), skew = dice_.below(timeout() / 4);
    settings_.work_end = settled() + length + 2 * timeout();
    Simulator simulator(nodes_, settings_);
    for (int node = 0; node < hosts; ++node) simulator.pause(node, settled() + dice_.below(skew), length);
    for (const Node& node : simulator.run()) {
      require(node.result->code == 0 && node.launches.size() == 1 && node.signals.empty(),
              "a suspension costs nothing");
      require(node.was_held, "workers wait until their lease is renewed");
    }
  }

  void outage_of_the_registry() {
    const int hosts = 2 + dice_.below(4);
    settings_.has_registry = true;
    settings_.stop_time = 0s;
    make_nodes(elastic_nodes(hosts, hosts, hosts));
    const bool is_short = dice_.below(2) == 0;
    const Duration length = is_short ? dice_.below(timeout() - 1ms) : 2 * timeout() + dice_.below(2 * timeout());
    settings_.work_end = settled() + length + timeout();
    Simulator simulator(nodes_, settings_);
    simulator.cut(Network::anywhere, Network::registry, settled(), length);
    for (const Node& node : simulator.run()) {
      require(node.result->code == 0, "the job outlives the outage");
      require(node.launches.size() == (is_short ? 1 : 2), "only a long outage costs a generation");
    }
  }

  // Each side has an endpoint, and starts a job before the network heals.
  void twins_that_meet() {
    const int hosts = 2 + dice_.below(6);
    settings_.has_registry = false;
    settings_.stop_time = 0s;
    settings_.endpoints = hosts;
    make_nodes(elastic_nodes(hosts, 1, hosts));
    const Duration healed = settled() + 30s;
    settings_.work_end = healed + 2 * timeout() + 30s;
    std::vector<int> sides(hosts);
    for (int& side : sides) side = dice_.below(3);
    const bool rejects = dice_.below(2) == 0;
    Simulator simulator(nodes_, settings_);
    for (int one = 0; one < hosts; ++one) {
      for (int other = 0; other < one; ++other) {
        if (sides[one] != sides[other]) part(simulator, one, other, 0s, healed, rejects);
      }
    }
    if (dice_.below(2) == 0) simulator.reset_connections(dice_.below(hosts), healed + dice_.below(1s));
    for (const Node& node : simulator.run()) {
      require(node.launched_at.front() < healed, "each side has started");
      require(node.result->code == 0 && node.launches.back().node_count == hosts, "twins end as one job");
    }
  }

  // The coordinator's workers finish first. It is lost while the others finish, or while it gives the verdict.
  void loss_at_the_very_end() {
    const int hosts = 3 + dice_.below(4);
    make_nodes(elastic_nodes(hosts, hosts - 1, hosts));
    settings_.last_call = settled();
    for (Node& node : nodes_) {
      node.starts_at = node.host == 0 ? 0s : 1s;
      node.fates = {{Fate::Kind::succeed, node.host == 0 ? 10s : 20s}};
    }
    Simulator simulator(nodes_, settings_);
    const std::set<int> unreached = some_hosts(hosts, 1 + dice_.below(hosts));
    const int fatal_end = hosts - dice_.below(2);
    int ends = 0;
    simulator.observe([&](int /*node*/, const Message& message) {
      if (!std::holds_alternative<Done>(message) || ++ends != fatal_end) return;
      // The others' workers end within two latencies, and must not be stopped before.
      for (const int host : unreached) simulator.cut(0, host, simulator.now(), 24h);
      simulator.crash(0, simulator.now() + 3 * settings_.latency);
    });
    for (const Node& node : simulator.run()) {
      require(node.crashed || (node.result->code == 0 && node.launches.size() == 1), "a finished job stays finished");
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
  static constexpr int kinds_of_loss = 6;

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

  // The first host, which mostly coordinates, is among them more often than not.
  std::set<int> some_hosts(int hosts, int count) {
    std::set<int> chosen;
    if (dice_.below(2) == 0) chosen.insert(0);
    while (std::ssize(chosen) < count) chosen.insert(dice_.below(hosts));
    return chosen;
  }

  void lose(Simulator& simulator, int node, Duration when, int kind) {
    if (kind == 0) simulator.crash(node, when);
    if (kind == 1) simulator.tell(node, when, Interrupt{SIGTERM});
    if (kind == 2) simulator.power_off(node, when);
    if (kind == 3) simulator.cut_off(node, when, 24h);
    if (kind == 4) simulator.pause(node, when, 20 * timeout());
    if (kind == 5) simulator.wall_off(node, when, 24h);
  }

  static void require_finished_without(const std::vector<Node>& nodes, const std::set<int>& lost) {
    for (const Node& node : nodes) {
      if (lost.contains(node.host)) continue;
      require(node.result->code == 0 && node.last_evidence.starts_with("fine"), "the others finish the job");
    }
  }

  static void part(Simulator& simulator, int one, int other, Duration when, Duration length, bool rejects) {
    for (const auto& [from, to] : {std::pair(one, other), std::pair(other, one)}) {
      rejects ? simulator.reject(from, to, when, length) : simulator.cut(from, to, when, length);
    }
  }

  // A fault that passes.
  void disturb(Simulator& simulator, int node, Duration when, Duration length) {
    const int host = nodes_[node].host, other = nodes_[dice_.below(count())].host;
    // A job of fixed size ends when a port refuses.
    switch (dice_.below(has_firewalls_ && nodes_[node].hello.bounds.is_elastic ? 10 : 7)) {
      case 0:
        return simulator.cut(host, Network::anywhere, when, length);
      case 1:
        return simulator.cut(Network::anywhere, host, when, length);
      case 2:
        return simulator.cut(host, other, when, length);
      case 3:
        return simulator.pause(node, when, length);
      case 4:
        simulator.reset_connections(node, when + dice_.below(length));
        return simulator.cut_off(host, when, dice_.below(2) == 0 ? length : 0s);
      case 5:
        return split(simulator, when, length);
      case 6:
        return simulator.cut_off(host, when, length);
      case 7:
        return simulator.reject(Network::anywhere, host, when, length);
      case 8:
        return simulator.reject(host, other, when, length);
      default:
        simulator.reset_connections(node, when + dice_.below(length));
        return simulator.wall_off(host, when, length);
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
  bool has_firewalls_ = true;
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

TEST_CASE("storms over a job that keeps its size") { run_schedules(12, &Schedule::storm_over_fixed_job); }
TEST_CASE("storms over an elastic job") { run_schedules(25, &Schedule::storm_over_elastic_job); }
TEST_CASE("the loss of any one node") { run_schedules(10, &Schedule::loss_of_any_one_node); }
TEST_CASE("short breaks") { run_schedules(10, &Schedule::short_breaks); }
TEST_CASE("long breaks that heal") { run_schedules(7, &Schedule::long_breaks_that_heal); }
TEST_CASE("losses close together") { run_schedules(12, &Schedule::losses_close_together); }
TEST_CASE("any number of leavers") { run_schedules(8, &Schedule::any_number_of_leavers); }
TEST_CASE("a partition for good") { run_schedules(3, &Schedule::partition_for_good); }
TEST_CASE("the suspension of all nodes") { run_schedules(3, &Schedule::suspension_of_all_nodes); }
TEST_CASE("an outage of the registry") { run_schedules(2, &Schedule::outage_of_the_registry); }
TEST_CASE("twins that meet") { run_schedules(3, &Schedule::twins_that_meet); }
TEST_CASE("a loss at the very end") { run_schedules(5, &Schedule::loss_at_the_very_end); }
