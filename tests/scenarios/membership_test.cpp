#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <csignal>
#include <cstdlib>

#include "tests/scenarios/simulator.hpp"

using namespace simulation;
using enum Fate::Kind;

namespace {

bool was_told(const Node& node, std::string_view text) {
  return std::ranges::any_of(node.warnings,
                             [&](const std::string& warning) { return warning.find(text) != std::string::npos; });
}

void check_all_end_with(const std::vector<Node>& nodes, int code, const std::string& verdict) {
  for (const Node& node : nodes) {
    if (node.crashed) continue;
    CHECK(node.result->code == code);
    CHECK(node.result->verdict == verdict);
  }
}

// Nodes that took part in a generation must have been told the same things, and ranks that do not overlap.
void check_generations_agree(const std::vector<Node>& nodes, int max_restarts) {
  std::map<int, std::map<int, Start>> generations;
  for (const Node& node : nodes) {
    for (const Start& start : node.launches) {
      REQUIRE(generations[start.generation].emplace(start.place.node_rank, start).second);
      REQUIRE((start.restarts == start.generation && start.restarts <= max_restarts));
      if (node.hello.node_rank != unstated) REQUIRE(start.place.node_rank == node.hello.node_rank);
    }
  }
  for (const auto& [_, starts] : generations) {
    const Start& first = starts.begin()->second;
    int next_rank = 0;
    for (const auto& [node_rank, start] : starts) {
      REQUIRE((start.world_size == first.world_size && start.place.first_rank >= next_rank));
      if (std::ssize(starts) == start.node_count) REQUIRE(start.place.first_rank == next_rank);
      next_rank = start.place.first_rank + start.place.workers;
    }
    if (std::ssize(starts) == first.node_count) REQUIRE(next_rank == first.world_size);
  }
}

void run_random_schedule(unsigned seed) {
  std::mt19937 random(seed);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  const auto time_below = [&](Duration bound) { return Duration(random() % bound.count()); };

  const int count = 1 + below(6), max_restarts = below(4), rotation = below(count);
  auto nodes = equal_nodes(count);
  for (int i = 0; i < count; ++i) {
    nodes[i].hello.workers = 1 + below(8);
    nodes[i].hello.node_rank = below(3) == 0 ? (i + rotation) % count : unstated;
    nodes[i].starts_at = time_below(10s);
    for (int generation = 0; generation <= max_restarts; ++generation) {
      nodes[i].fates.push_back({below(4) > 0 ? succeed : below(2) == 0 ? fail : lose_connection, time_below(8s)});
    }
  }
  Simulator simulator(nodes, {.seed = seed, .max_restarts = max_restarts, .join_timeout = 40s, .node_timeout = 15s});
  bool peaceful = true;
  for (int faults = below(4); faults > 0; --faults) {
    const int node = below(count), kind = below(4);
    const Duration when = time_below(30s);
    if (kind == 0) simulator.crash(node, when);
    if (kind == 1) simulator.cut_off(node, when, time_below(30s));
    if (kind == 2) simulator.tell(node, when, Interrupt{.signal = below(2) == 0 ? SIGINT : SIGTERM});
    if (kind == 3) simulator.tell(node, when, Notify{SIGUSR1});
    peaceful = peaceful && (kind == 3 || (kind == 2 && when > 13s));
  }

  const auto& ended = simulator.run();
  check_generations_agree(ended, max_restarts);
  if (peaceful) check_all_end_with(ended, ended[0].result->code, ended[0].result->verdict);
  if (std::ranges::any_of(ended, [](const Node& node) { return node.result && node.result->code == 0; })) {
    for (const Node& node : ended) REQUIRE(node.last_evidence.starts_with("fine"));
  }
}

}  // namespace

TEST_CASE("random schedules of failures, crashes, partitions and signals keep every invariant") {
  const char* chosen = std::getenv("IDIST_SIMULATIONS");
  const unsigned schedules = chosen ? std::strtoul(chosen, nullptr, 10) : 2000;
  for (unsigned seed = 0; seed < schedules; ++seed) {
    INFO("seed " << seed);
    REQUIRE_NOTHROW(run_random_schedule(seed));
  }
}

TEST_CASE("a culprit that exits after its victim is waited for") {
  auto nodes = equal_nodes(3);
  nodes[0].fates = {{lose_connection, 1s}};
  nodes[1].fates = {{fail, 4s}};
  nodes[2].fates = {{succeed, 1h}};
  check_all_end_with(Simulator(nodes, {}).run(), 1, "failed n1");
}

TEST_CASE("the wait for a culprit is bounded, and a certain failure has none") {
  auto nodes = equal_nodes(2);
  nodes[0].fates = {{succeed, 1h}};
  nodes[1].fates = {{lose_connection, 1s}};
  const Duration patient = Simulator(nodes, {}).run()[0].exited_at;
  nodes[1].fates = {{fail, 1s}};
  const Duration prompt = Simulator(nodes, {}).run()[0].exited_at;
  CHECK(patient - prompt > culprit_wait - 3500ms);
  CHECK(patient < 15s);
}

TEST_CASE("ten failures in one generation cost one restart") {
  auto nodes = equal_nodes(10);
  for (Node& node : nodes) node.fates = {{fail, 1s}};
  Simulator simulator(nodes, {.max_restarts = 1});
  check_all_end_with(simulator.run(), 0, "");
}

TEST_CASE("a short break is reported and costs nothing") {
  auto nodes = equal_nodes(2);
  nodes[0].fates = nodes[1].fates = {{succeed, 5min}};
  Simulator simulator(nodes, {});
  simulator.cut_off(1, 20s, 55s);
  const auto& ended = simulator.run();
  check_all_end_with(ended, 0, "");
  CHECK(was_told(ended[0], "n1 has been silent for 10 s"));
  CHECK(was_told(ended[1], "n0 has been silent for 10 s"));
  CHECK(was_told(ended[0], "n1 answers again"));
}

TEST_CASE("a second Ctrl-C does not sit through the timeout of a silent coordinator") {
  auto nodes = equal_nodes(2);
  nodes[0].fates = nodes[1].fates = {{succeed, 1h}};
  Simulator simulator(nodes, {});
  simulator.cut_off(0, 10s, 10min);
  simulator.tell(1, 15s, Interrupt{SIGINT});
  simulator.tell(1, 16s, Interrupt{SIGINT});
  CHECK(simulator.run()[1].exited_at < 25s);
}

TEST_CASE("a second Ctrl-C kills, on whichever node it is pressed, and one to all nodes does not") {
  const auto kills = [](Duration gap) {
    auto nodes = equal_nodes(2);
    nodes[0].fates = nodes[1].fates = {{succeed, 1h}};
    Simulator simulator(nodes, {.stop_time = 20s});
    simulator.tell(0, 10s, Interrupt{SIGINT});
    simulator.tell(1, 10s + gap, Interrupt{SIGINT});
    return std::ranges::count(simulator.run()[0].signals, SIGKILL);
  };
  CHECK(kills(100ms) == 0);
  CHECK(kills(5s) == 1);
}

TEST_CASE("a node that crashes after its work is done spoils nothing") {
  auto nodes = equal_nodes(2);
  nodes[0].fates = {{succeed, 60s}};
  Simulator simulator(nodes, {});
  simulator.crash(1, 30s);
  check_all_end_with(simulator.run(), 0, "");
}

TEST_CASE("a signal sent to all nodes together is one signal, and a later one is another") {
  auto nodes = equal_nodes(4);
  for (Node& node : nodes) node.fates = {{succeed, 60s}};
  Simulator simulator(nodes, {});
  for (int node = 0; node < 4; ++node) simulator.tell(node, 20s + node * 100ms, Notify{SIGUSR1});
  simulator.tell(2, 30s, Notify{SIGUSR1});
  for (const Node& node : simulator.run()) CHECK(node.signals == std::vector{SIGUSR1, SIGUSR1});
}

TEST_CASE("a wait is explained early, and then at widening intervals") {
  auto nodes = equal_nodes(2);
  nodes.pop_back();
  Simulator simulator(nodes, {});
  const Node& alone = simulator.run()[0];
  CHECK(alone.warnings.front() == "1 of 2 nodes joined (n0); missing: 1 more; giving up in 597 s\n    advice");
  CHECK(alone.warnings.size() == 6);
  CHECK(alone.exited_at == 600s);
}

TEST_CASE("ten times the nodes cost about ten times the messages") {
  const auto messages = [](int count) {
    Simulator simulator(equal_nodes(count), {});
    simulator.run();
    return simulator.messages();
  };
  CHECK(messages(1000) < 12 * messages(100));
}

TEST_CASE("host names sort as people count") {
  CHECK(natural_less("n7", "n66"));
  CHECK(natural_less("r2n10", "r10n2"));
  CHECK(natural_less("n099", "n100"));
  CHECK(natural_less("n", "n0"));
  CHECK_FALSE(natural_less("n66", "n66"));
}
