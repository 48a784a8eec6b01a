// Cases at the edge of "never two generations, never a needless halt", which chance seldom brings about.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <csignal>
#include <utility>

#include "tests/scenarios/simulator.hpp"

using namespace simulation;

namespace {

// They join in the order of their numbers, so the voter set is the first of them.
std::vector<Node> nodes_in_order(int count, int min_nodes) {
  std::vector<Node> nodes = elastic_nodes(count, min_nodes, count);
  for (Node& node : nodes) node.starts_at = node.host * 1s;
  return nodes;
}

}  // namespace

TEST_CASE("a node that has just lost its vote does not block the election") {
  Simulator simulator(nodes_in_order(5, 3), {.work_end = 5min});
  simulator.crash(4, 60s);
  // Of the cluster state that ends the change from five voters to three, only the fourth node hears.
  int acknowledgements = 0;
  int joint_index = unstated;
  simulator.observe([&](int node, const Message& message) {
    const auto* cluster_state = std::get_if<ClusterState>(&message);
    if (cluster_state && node == 0 && cluster_state->old_voters.size() == 5) joint_index = cluster_state->index;
    const auto* acknowledge = std::get_if<Acknowledge>(&message);
    if (!acknowledge || acknowledge->index != joint_index || ++acknowledgements != 2) return;
    for (const int host : {1, 2}) simulator.cut(0, host, simulator.now(), 24h);
    simulator.crash(0, simulator.now() + 200ms);
  });
  const auto& ended = simulator.run();
  REQUIRE(ended[0].crashed);
  for (const int node : {1, 2, 3})
    CHECK((ended[node].result->code == 0 && ended[node].launches.back().node_count == 3));
}

TEST_CASE("killed nodes cost no lease, the coordinator and one without a vote among them") {
  for (const bool has_registry : {false, true}) {
    Simulator simulator(nodes_in_order(8, 2), {.work_end = 5min, .has_registry = has_registry});
    simulator.crash(0, 60s);
    simulator.crash(7, 60s);
    CHECK(simulator.run()[1].launched_at.at(1) < 66s);
  }
}

TEST_CASE("a node behind a firewall is not taken for dead") {
  for (const bool has_registry : {false, true}) {
    for (const int host : {0, 2}) {
      Simulator simulator(nodes_in_order(3, 2), {.work_end = 10min, .has_registry = has_registry});
      simulator.wall_off(host, 60s, 24h);
      simulator.reset_connections(host, 61s);
      const Node& other = simulator.run()[1];
      CHECK((other.launched_at.at(1) > 60s + Timing(60s).fence() && other.result->code == 0));
    }
  }
}

TEST_CASE("a newcomer that a firewall keeps from a job in a registry leaves that job alone") {
  auto nodes = nodes_in_order(3, 1);
  nodes[2].starts_at = 60s;
  Simulator simulator(nodes, {.last_call = 5s, .work_end = 5min, .has_registry = true});
  for (const int host : {0, 1}) simulator.reject(2, host, 0s, 4min);
  const auto& ended = simulator.run();
  CHECK((ended[0].launched_at.at(1) > 4min && ended[2].launches.at(0).node_count == 3));
}

TEST_CASE("a newcomer that takes over from a coordinator behind a firewall waits for its workers") {
  auto nodes = nodes_in_order(3, 1);
  nodes[2].starts_at = 61s;
  Simulator simulator(nodes, {.last_call = 5s, .work_end = 10min, .has_registry = true});
  simulator.wall_off(0, 60s, 24h);
  CHECK(simulator.run()[2].launched_at.at(0) > 60s + Timing(60s).fence());
}

TEST_CASE("the entry of an elastic job that was killed holds up the next for seconds") {
  auto nodes = nodes_in_order(2, 2);
  for (const int host : {0, 1}) nodes.push_back(successor(nodes[host], 70s));
  Simulator simulator(nodes, {.work_end = 5min, .has_registry = true});
  for (const int node : {0, 1}) simulator.crash(node, 60s);
  const Node& next = simulator.run()[2];
  CHECK((next.launches.at(0).generation == 0 && next.launched_at[0] < 85s));
}

TEST_CASE("the next job of an id waits for workers that are still saving") {
  auto nodes = nodes_in_order(3, 1);
  nodes.push_back(successor(nodes[0], 70s));
  Simulator simulator(nodes, {.last_call = 3s, .stop_time = 40s, .work_end = 10min, .has_registry = true});
  simulator.crash(0, 60s);
  simulator.tell(1, 66s, Interrupt{SIGINT});
  const auto& ended = simulator.run();
  CHECK(ended[3].launched_at.at(0) > std::max(ended[1].exited_at, ended[2].exited_at));
}

TEST_CASE("a spare that takes over a registry's entry can still leave") {
  for (Duration gap = 0ms; gap < 1500ms; gap += 25ms) {
    auto nodes = elastic_nodes(3, 1, 2);
    nodes[2].starts_at = 5s;
    Simulator simulator(nodes, {.seed = static_cast<unsigned>(gap.count()), .work_end = 1min, .has_registry = true});
    simulator.crash(0, 20s);
    simulator.tell(2, 20s + gap, Interrupt{SIGTERM});
    const auto& ended = simulator.run();
    CHECK((ended[1].result->code == 0 && ended[2].exited_at < 40s));
  }
}

TEST_CASE("the younger of two twins joins the older, whose ranks stay") {
  auto nodes = elastic_nodes(4, 1, 4);
  nodes[0].starts_at = nodes[3].starts_at = 60s;
  Simulator simulator(nodes, {.last_call = 5s, .work_end = 10min, .endpoints = 2});
  for (const int younger : {0, 3}) {
    for (const int older : {1, 2}) simulator.reject(younger, older, 0s, 2min);
    for (const int older : {1, 2}) simulator.reject(older, younger, 0s, 2min);
  }
  const auto& ended = simulator.run();
  for (const Node& node : ended) {
    CHECK((node.launches.front().node_count == 2 && node.launches.back().node_count == 4));
    CHECK(node.was_told("started twice") == (node.host == 0 || node.host == 3));
  }
  CHECK(ended[1].launches.back().place.node_rank == 0);
}

TEST_CASE("a twin's node that has missed the order to merge gets it from the others") {
  auto nodes = elastic_nodes(3, 1, 3);
  nodes[1].starts_at = nodes[2].starts_at = 60s;
  Simulator simulator(nodes, {.last_call = 10s, .work_end = 10min, .endpoints = 2});
  for (const int younger : {1, 2}) simulator.reject(younger, 0, 0s, 2min);
  simulator.reject(0, 1, 0s, 2min);
  simulator.wall_off(2, 110s, 30s);
  CHECK(simulator.run()[2].launches.back().node_count == 3);
}

TEST_CASE("a node whose workers finish while it is cut off makes nobody run again") {
  auto nodes = nodes_in_order(3, 2);
  for (Node& node : nodes) node.fates = {{Fate::Kind::succeed, 60s}};
  Simulator simulator(nodes, {});
  simulator.cut_off(2, 50s, 80s);
  for (const Node& node : simulator.run()) CHECK((node.result->code == 0 && node.launches.size() == 1));
}

TEST_CASE("a node that wakes and hears nothing keeps its workers still, even on TERM, and then kills them") {
  Simulator simulator(nodes_in_order(3, 2), {.work_end = 20min});
  simulator.pause(2, 60s, 5min);
  simulator.cut_off(2, 60s, 24h);
  simulator.tell(2, 6min + 5s, Interrupt{SIGTERM});
  const Node& node = simulator.run()[2];
  CHECK((node.was_held && node.signals == std::vector{SIGKILL}));
}
