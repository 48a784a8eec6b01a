#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <csignal>

#include "tests/scenarios/simulator.hpp"

using namespace simulation;
using enum Fate::Kind;

namespace {

void check_all_end_with(const std::vector<Node>& nodes, int code, const std::string& verdict) {
  for (const Node& node : nodes) {
    if (node.crashed) continue;
    CHECK(node.result->code == code);
    CHECK(node.verdict() == verdict);
  }
}

}  // namespace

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
  CHECK(ended[0].was_told("n1 has been silent for 10 s"));
  CHECK(ended[1].was_told("n0 has been silent for 10 s"));
  CHECK(ended[0].was_told("n1 answers again"));
}

TEST_CASE("a signal that is sent while the lines are reset arrives once") {
  auto nodes = equal_nodes(3);
  Simulator simulator(nodes, {.work_end = 5min});
  simulator.cut_off(1, 20s, 50s);
  simulator.tell(1, 21s, Notify{SIGUSR1});
  simulator.tell(0, 30s, Notify{SIGUSR2});
  simulator.reset_connections(1, 40s);
  for (const Node& node : simulator.run()) {
    CHECK(std::ranges::is_permutation(node.signals, std::vector{SIGUSR1, SIGUSR2}));
    CHECK((node.result->code == 0 && node.launches.size() == 1));
  }
}

TEST_CASE("a job that is suspended as a whole goes on") {
  for (const auto& nodes : {equal_nodes(3), elastic_nodes(3, 2, 3)}) {
    Simulator simulator(nodes, {.work_end = 30min});
    for (int node = 0; node < 3; ++node) simulator.pause(node, 20s + node * 1s, 20min);
    for (const Node& node : simulator.run()) CHECK((node.result->code == 0 && node.launches.size() == 1));
  }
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

TEST_CASE("a second Ctrl-C on every node is passed on once") {
  const auto messages = [](int count) {
    Simulator simulator(equal_nodes(count), {.stop_time = 20s});
    for (int node = 0; node < count; ++node) {
      for (const auto time : {5s, 6s}) simulator.tell(node, time, Interrupt{.signal = SIGINT});
    }
    simulator.run();
    return simulator.messages();
  };
  CHECK(messages(200) < 12 * messages(20));
}

TEST_CASE("host names sort as people count") {
  CHECK(natural_less("n7", "n66"));
  CHECK(natural_less("r2n10", "r10n2"));
  CHECK(natural_less("n099", "n100"));
  CHECK(natural_less("n", "n0"));
  CHECK_FALSE(natural_less("n66", "n66"));
}
