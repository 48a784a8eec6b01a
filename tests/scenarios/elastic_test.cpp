#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <csignal>

#include "tests/scenarios/simulator.hpp"

using namespace simulation;

namespace {

// The hosts of the last generation, by node rank.
std::string last_order(const std::vector<Node>& nodes) {
  std::map<int, std::map<int, std::string>> generations;
  for (const Node& node : nodes) {
    for (const Start& start : node.launches) generations[start.generation][start.place.node_rank] = node.hello.host;
  }
  std::string order;
  for (const auto& [_, host] : generations.rbegin()->second) order += (order.empty() ? "" : " ") + host;
  return order;
}

}  // namespace

TEST_CASE("a spare steps in at once, behind the nodes that were there") {
  auto nodes = elastic_nodes(4, 3, 3);
  nodes[1].starts_at = 20s;
  for (const int victim : {0, 2}) {
    Simulator simulator(nodes, {.work_end = 5min});
    simulator.crash(victim, 60s);
    const auto& ended = simulator.run();
    CHECK(last_order(ended) == (victim == 0 ? "n2 n3 n1" : "n0 n3 n1"));
    CHECK(ended[1].was_told("waits until it is needed"));
    CHECK(ended[1].launched_at.at(0) < 66s);
    CHECK(ended[1].launches.at(0).restarts == 0);
  }
}

TEST_CASE("a spare that is never needed has the job's result") {
  auto nodes = elastic_nodes(3, 2, 2);
  nodes[2].starts_at = 5s;
  nodes[1].fates = {{Fate::Kind::fail, 20min}};
  const Node spare = Simulator(nodes, {.work_end = 1h}).run()[2];
  CHECK((spare.launches.empty() && spare.verdict() == "failed n1"));
}

TEST_CASE("a restarted first node joins the job that went on without it") {
  auto nodes = elastic_nodes(3, 1, 3);
  nodes.push_back(successor(nodes[0], 90s));
  Simulator simulator(nodes, {.last_call = 0s, .work_end = 5min});
  simulator.crash(0, 60s);
  const auto& ended = simulator.run();
  CHECK(last_order(ended).ends_with(" n0"));
  CHECK((ended[3].launches.size() == 1 && ended[3].launches[0].node_count == 3));
}

TEST_CASE("a first node that is back before its predecessor is given up starts no job of its own") {
  auto nodes = elastic_nodes(3, 1, 3);
  nodes.push_back(successor(nodes[0], 65s));
  Simulator simulator(nodes, {.last_call = 0s, .work_end = 15min});
  simulator.vanish(0, 60s);
  const Node& back = simulator.run()[3];
  CHECK(back.was_told("has this job running"));
  CHECK((back.launches.size() == 1 && back.launches[0].node_count == 3));
}

TEST_CASE("the owners of a list's endpoints gather one job, without the first if need be") {
  auto nodes = elastic_nodes(4, 3, 4);
  nodes.erase(nodes.begin());
  CHECK(last_order(Simulator(nodes, {.endpoints = 4}).run()) == "n1 n2 n3");
  CHECK(last_order(Simulator(equal_nodes(4), {.endpoints = 4}).run()) == "n0 n1 n2 n3");
}

TEST_CASE("late nodes that come together cost one regrouping") {
  auto nodes = elastic_nodes(5, 2, 8);
  for (int late = 2; late < 5; ++late) nodes[late].starts_at = 60s + late * 1s;
  const Node first = Simulator(nodes, {.work_end = 5min}).run()[0];
  CHECK((first.launches.size() == 2 && first.launches[1].node_count == 5));
}

TEST_CASE("nodes that come one by one cost no message to each of the others") {
  const auto messages = [](int count) {
    auto nodes = elastic_nodes(count, 5, count);
    for (int node = 5; node < count; ++node) nodes[node].starts_at = 8s + node * Duration(4s) / count;
    Simulator simulator(nodes, {.last_call = 5s, .work_end = 20s, .latency = 1ms});
    CHECK(simulator.run().back().launches.back().node_count == count);
    return simulator.messages();
  };
  CHECK(messages(300) < 12 * messages(30));
}

TEST_CASE("a node that keeps failing gives way to a spare, and comes back only if it must") {
  auto nodes = elastic_nodes(4, 2, 3);
  nodes[3].starts_at = 5s;
  nodes[1].fates = {{Fate::Kind::fail}, {Fate::Kind::fail}};
  const Simulator::Settings settings{.max_restarts = 2, .work_end = 10min};
  CHECK(last_order(Simulator(nodes, settings).run()) == "n0 n2 n3");

  Simulator simulator(nodes, settings);
  simulator.crash(2, 3min);
  CHECK(last_order(simulator.run()) == "n0 n3");
  Simulator worse(nodes, settings);
  worse.crash(2, 3min);
  worse.crash(3, 4min);
  CHECK(last_order(worse.run()) == "n0 n1");
}

TEST_CASE("nodes leave on TERM down to the last, the coordinator among them") {
  Simulator simulator(elastic_nodes(4, 1, 4), {.work_end = 5min});
  simulator.tell(0, 30s, Interrupt{SIGTERM});
  simulator.tell(1, 30s, Interrupt{SIGTERM});
  simulator.tell(2, 60s, Interrupt{SIGTERM});
  const auto& ended = simulator.run();
  CHECK(last_order(ended) == "n3");
  CHECK((ended[3].result->code == 0 && ended[3].launched_at.back() < 66s));
  CHECK((ended[0].result->node_only && ended[0].verdict() == "this node has left the job"));
}

TEST_CASE("a node that is told to leave during a handover does not strand the last") {
  for (Duration gap = 0ms; gap < 5s; gap += 50ms) {
    Simulator simulator(elastic_nodes(3, 1, 3), {.work_end = 1min});
    simulator.tell(0, 30s, Interrupt{SIGTERM});
    simulator.tell(1, 30s + gap, Interrupt{SIGTERM});
    const auto& ended = simulator.run();
    CHECK((ended[2].result->code == 0 && ended[2].exited_at < 65s && !ended[0].was_told("was lost")));
  }
}

TEST_CASE("a node that ran a generation alone is asked for on its own machine") {
  auto nodes = elastic_nodes(3, 1, 3);
  nodes[1].starts_at = nodes[2].starts_at = 40s;
  const Simulator::Settings settings{.stop_time = 3min, .work_end = 10min};
  Simulator silent(nodes, settings);
  silent.cut_off(0, 50s, 24h);
  CHECK(silent.run()[1].launched_at.at(0) > 145s);
  Simulator gone(nodes, settings);
  gone.crash(0, 50s);
  CHECK(gone.run()[1].launched_at.at(0) < 55s);
}

TEST_CASE("a coordinator that is killed while its workers save costs no lease") {
  Simulator simulator(elastic_nodes(3, 1, 3), {.stop_time = 10s, .work_end = 5min});
  simulator.tell(0, 30s, Interrupt{SIGTERM});
  simulator.crash(0, 35s);
  CHECK(simulator.run()[1].launched_at.at(1) < 45s);
}

TEST_CASE("Ctrl-C on a spare while the job regroups, and TERM on a node that is done, harm nobody") {
  auto nodes = elastic_nodes(5, 2, 3);
  nodes[3].starts_at = nodes[4].starts_at = 10s;
  Simulator regrouping(nodes, {.work_end = 5min});
  regrouping.power_off(2, 30s);
  regrouping.tell(4, 110s, Interrupt{SIGINT});
  CHECK(regrouping.run()[0].result->code == 0);

  nodes[1].fates = {{Fate::Kind::succeed, 10s}};
  Simulator done(nodes, {.work_end = 5min});
  done.tell(1, 60s, Interrupt{SIGTERM});
  const auto& ended = done.run();
  CHECK((ended[0].launches.size() == 1 && ended[1].result->code == 0 && ended[1].exited_at < 62s));
}

TEST_CASE("a restarted first node that finds enough newcomers waiting still joins the running job") {
  auto nodes = elastic_nodes(4, 2, 2);
  nodes[2].starts_at = 10s;
  nodes[3].starts_at = 80s;
  nodes.push_back(successor(nodes[0], 90s));
  Simulator simulator(nodes, {.work_end = 5min});
  simulator.crash(0, 60s);
  const auto& ended = simulator.run();
  CHECK((ended[3].launches.empty() && ended[4].launches.empty() && ended[4].result->code == 0));
}

TEST_CASE("TERM ends a job that cannot spare the node, and INT any job") {
  for (const auto& [least, signal] : {std::pair(3, SIGTERM), std::pair(1, SIGINT)}) {
    Simulator simulator(elastic_nodes(3, least, 3), {.work_end = 5min});
    simulator.tell(1, 30s, Interrupt{signal});
    for (const Node& node : simulator.run()) CHECK((node.signals == std::vector{signal} && !node.result->node_only));
  }
}

TEST_CASE("a job with too few nodes waits for more, and then says what it lost") {
  Simulator simulator(elastic_nodes(3, 3, 4), {.work_end = 1h});
  simulator.crash(2, 60s);
  const Node& node = simulator.run()[1];
  CHECK(node.was_told("2 of 3 to 4 nodes joined (n0, n1); giving up in"));
  CHECK(node.verdict().starts_with("root cause: n2 was lost"));
  CHECK((node.exited_at > 660s && node.exited_at < 670s));
}

TEST_CASE("two nodes survive losing the coordinator only with a registry") {
  for (const bool has_registry : {false, true}) {
    auto nodes = elastic_nodes(2, 1, 2);
    nodes[1].starts_at = 2s;
    Simulator simulator(nodes, {.work_end = 5min, .has_registry = has_registry});
    simulator.crash(0, 60s);
    const Node& other = simulator.run()[1];
    CHECK(other.result->code == (has_registry ? 0 : rendezvous_failure_code));
    if (!has_registry) CHECK(other.exited_at < 70s);
  }
}

TEST_CASE("a job outlives the deletion of its entry in the registry") {
  Simulator simulator(elastic_nodes(3, 3, 3), {.work_end = 10min, .has_registry = true});
  simulator.erase_entry(60s);
  for (const Node& node : simulator.run()) CHECK((node.result->code == 0 && node.launches.size() == 2));
}

TEST_CASE("a node that wakes after its job's entry has expired does not revive the job") {
  Simulator simulator(elastic_nodes(2, 1, 2), {.work_end = 5min, .has_registry = true});
  simulator.pause(1, 60s, 1h);
  const Node& node = simulator.run()[1];
  CHECK((node.launches.size() == 1 && node.verdict().ends_with("the job has ended without this node")));
}

TEST_CASE("a node that wakes to find itself replaced kills its workers at once, and rejoins") {
  for (const int sleeper : {0, 1}) {
    Simulator simulator(elastic_nodes(3, 2, 3), {.stop_time = 20s, .work_end = 20min});
    simulator.pause(sleeper, 60s, 9min);
    const Node& node = simulator.run()[sleeper];
    CHECK(std::ranges::count(node.signals, SIGKILL) == 1);
    CHECK((node.launches.size() == 2 && node.launched_at[1] < 10min + 30s));
  }
}

TEST_CASE("bounds in workers take whole nodes, and regroupings can be limited") {
  auto nodes = elastic_nodes(4, 1, 4);
  for (Node& node : nodes) {
    node.hello.workers = 4;
    node.hello.bounds.min_workers = 5;
    node.hello.bounds.max_workers = 14;
    node.starts_at = node.host * 1s;
  }
  Simulator simulator(nodes, {.max_regroupings = 1, .work_end = 10min});
  simulator.crash(1, 60s);
  simulator.crash(2, 120s);
  const auto& ended = simulator.run();
  CHECK(last_order(ended) == "n0 n2 n3");
  CHECK(ended[0].verdict() == "lost n2");
}
