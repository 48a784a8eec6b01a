// SIGUSR1 ends a job that has no running workers to answer it.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <cstddef>
#include <vector>

#include "tests/scenarios/simulator.hpp"

using namespace simulation;

namespace {

void check_all_pause(const std::vector<Node>& nodes, std::size_t most_launches) {
  for (const Node& node : nodes) {
    if (node.crashed) continue;
    CHECK(node.result->code == pause_code);
    CHECK(node.launches.size() <= most_launches);
  }
}

}  // namespace

TEST_CASE("the pause signal ends the wait for nodes") {
  auto nodes = equal_nodes(3);
  nodes.pop_back();
  Simulator simulator(nodes, {.has_registry = GENERATE(false, true)});
  simulator.tell(GENERATE(0, 1), 20s, Notify{pause_signal});
  check_all_pause(simulator.run(), 0);
}

TEST_CASE("the pause signal ends a restart") {
  auto nodes = equal_nodes(3);
  nodes[1].fates = {{Fate::Kind::fail, 10s}};
  Simulator simulator(nodes, {.max_restarts = 1, .stop_time = 20s, .work_end = 5min});
  simulator.tell(GENERATE(0, 1, 2), 20s, Notify{pause_signal, GENERATE(false, true)});
  check_all_pause(simulator.run(), 1);
}

TEST_CASE("the pause signal outlives an election") {
  const unsigned seed = GENERATE(range(0U, 5U));
  const bool has_registry = GENERATE(false, true);
  const int delay_ms = GENERATE(1, 200, 3000);
  CAPTURE(seed, has_registry, delay_ms);
  auto nodes = elastic_nodes(4, 2, 4);
  for (Node& node : nodes) node.starts_at = node.host == 0 ? 0s : 5s;  // so that n0 coordinates
  Simulator simulator(nodes, {.seed = seed, .stop_time = 5s, .work_end = 10min, .has_registry = has_registry});
  simulator.crash(0, 60s);
  simulator.tell(2, 60s + Duration(delay_ms), Notify{pause_signal});
  check_all_pause(simulator.run(), 1);
}

TEST_CASE("the pause signal does not wait for a coordinator that cannot be elected") {
  Simulator simulator(elastic_nodes(3, 1, 3), {.work_end = 1h});
  simulator.cut_off(2, 60s, 24h);
  simulator.tell(2, 150s, Notify{pause_signal});
  const Node& node = simulator.run()[2];
  CHECK((node.result->code == pause_code && node.exited_at < 170s));
}

TEST_CASE("later workers are owed a pause signal that earlier ones went on after, whoever coordinates") {
  Simulator simulator(elastic_nodes(3, 2, 3), {.work_end = 10min});
  simulator.tell(1, 60s, Notify{pause_signal});
  simulator.crash(0, 2min);
  for (const Node& node : simulator.run()) {
    if (node.crashed) continue;
    CHECK((node.result->code == 0 && !node.launches.front().repeats_pause_signal));
    CHECK(node.launches.back().repeats_pause_signal);
  }
}

TEST_CASE("a node that joins does not stop workers that may be saving") {
  auto nodes = elastic_nodes(2, 1, 2);
  nodes[1].starts_at = 65s;
  Simulator simulator(nodes, {.work_end = 10min});
  simulator.tell(0, 60s, Notify{pause_signal});
  CHECK(simulator.run()[0].launched_at.at(1) > 60s + saving_time);
}
