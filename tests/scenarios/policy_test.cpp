// What a job does while it backs off, and when it swaps a straggler.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <csignal>
#include <vector>

#include "tests/scenarios/simulator.hpp"

using namespace simulation;

namespace {

// n0 coordinates, and n1 fails at once in each generation. From the 12th on, the pauses are over four minutes.
Simulator failing_job(std::vector<Node> nodes) {
  for (Node& node : nodes) node.starts_at = node.host == 0 ? 0s : 5s;
  nodes[1].fates.assign(13, {Fate::Kind::fail, 100ms});
  return {nodes, {.max_restarts = 20, .join_timeout = 60s, .work_end = 2h, .restart_policy = {.longest_pause = 1h}}};
}

constexpr Duration in_a_long_pause = 450s;

Note swap_request(int rank) { return {.body = SwapRequest{{Reason::Kind::straggler, "slow", rank}}}; }

}  // namespace

TEST_CASE("nodes sit out a pause that is longer than their timeouts, and only the coordinator hears of each setback") {
  Simulator simulator = failing_job(GENERATE(equal_nodes(3), elastic_nodes(3, 3, 3)));
  for (const Node& node : simulator.run()) {
    CHECK((node.result->code == 0 && node.launches.size() == 14));
    CHECK(node.launched_at.at(13) - node.launched_at.at(12) > 512s);
    CHECK(node.setbacks.size() == (node.host == 0 ? 13 : 0));
  }
}

TEST_CASE("a signal or a lost node ends a job that backs off, without waiting for the pause") {
  Simulator simulator = failing_job(equal_nodes(3));
  int code = rendezvous_failure_code;
  SECTION("a stop") {
    simulator.tell(GENERATE(0, 2), in_a_long_pause, Interrupt{.signal = SIGINT});
    code = 128 + SIGINT;
  }
  SECTION("the pause signal") {
    simulator.tell(GENERATE(0, 2), in_a_long_pause, Notify{pause_signal});
    code = pause_code;
  }
  SECTION("a crash") { simulator.crash(GENERATE(0, 2), in_a_long_pause); }
  for (const Node& node : simulator.run()) {
    if (node.crashed) continue;
    CHECK((node.result->code == code && node.launches.size() == 12));
    CHECK(node.exited_at < in_a_long_pause + 10s);
  }
}

TEST_CASE("a regrouping ends a row of failures") {
  auto nodes = elastic_nodes(3, 2, 3);
  for (Node& node : nodes) node.starts_at = node.host == 0 ? 0s : 5s;
  nodes[1].fates.assign(10, {Fate::Kind::fail, 100ms});
  nodes[1].fates[8] = {Fate::Kind::succeed, 1h};
  Simulator simulator(nodes, {.max_restarts = 20, .work_end = 2h, .restart_policy = {.longest_pause = 1h}});
  simulator.crash(2, 10min);
  const Node& node = simulator.run()[0];
  CHECK(node.launched_at.at(8) - node.launched_at.at(7) > 16s);
  CHECK(node.launched_at.at(10) - node.launched_at.at(9) < 10s);
}

TEST_CASE("a straggler's node gives its place to a spare without a restart, and does not get it back") {
  auto nodes = elastic_nodes(3, 2, 2);
  nodes[1].starts_at = 5s;
  nodes[2].starts_at = 30s;
  Simulator simulator(nodes, {.work_end = 10min});
  const int slow = GENERATE(0, 1);
  simulator.tell(0, 60s, swap_request(slow));
  simulator.tell(1 - slow, 120s, swap_request(1));
  const auto& ended = simulator.run();
  CHECK((ended[slow].launches.size() == 1 && ended[1 - slow].launches.size() == 2));
  const Start& start = ended[2].launches.at(0);
  CHECK((start.is_regrouping && start.restarts == 0 && start.reason.kind == Reason::Kind::straggler));
  CHECK((ended[0].was_told("no spare can take it") && ended[0].setbacks.empty()));
  for (const Node& node : ended) CHECK(node.result->code == 0);
}

TEST_CASE("a lost node is one setback, even the coordinator, and one that leaves is none") {
  auto nodes = elastic_nodes(3, 2, 3);
  for (Node& node : nodes) node.starts_at = node.host == 0 ? 0s : 5s;
  Simulator simulator(nodes, {.work_end = 10min, .has_registry = GENERATE(false, true)});
  const int gone = GENERATE(0, 2);
  const bool leaves = GENERATE(false, true);
  CAPTURE(gone, leaves);
  leaves ? simulator.tell(gone, 60s, Interrupt{.signal = SIGTERM}) : simulator.crash(gone, 60s);
  std::size_t setbacks = 0;
  for (const Node& node : simulator.run()) setbacks += node.setbacks.size();
  CHECK(setbacks == (leaves ? 0 : 1));
}
