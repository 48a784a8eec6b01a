// The schedules of all members fit together, in groups far larger than a test can run.
#include <bit>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "apps/bench/simulation.hpp"
#include "tests/shm_race/meshes.hpp"

namespace {

using namespace idist::detail::shm;
using bench::Simulation;

TEST_CASE("every frame that a member sends is one that another expects, whatever the nodes") {
  std::mt19937 random(test_seed());
  for (int turn = 0; turn < 150; ++turn) {
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    const int nodes = 2 + below(20), least = 1 + below(4), extra = turn % 25 == 0 ? 200 : below(6);
    const Topology topology(random_leaders(random, nodes, least, extra));
    const auto kind = static_cast<Collective::Kind>(below(Collective::Exchange));
    const std::size_t bytes = kind == Collective::Barrier ? 0 : 1 + below(1 << below(extra > 100 ? 15 : 21));
    CAPTURE(test_seed(), turn, nodes, topology.size(), kind, bytes);
    CHECK_NOTHROW(Simulation(topology, kind, bytes, below(topology.size())));
  }
}

TEST_CASE("comparing the calls adds no round, and large collectives send little more than they must") {
  const std::size_t nodes = GENERATE(2, 3, 8, 100, 1024);
  CAPTURE(nodes);
  std::vector<int> leaders(nodes);
  std::iota(leaders.begin(), leaders.end(), 0);
  const Topology topology(leaders);
  const auto levels = static_cast<int>(std::bit_width(nodes - 1));
  for (const auto kind : {Collective::Barrier, Collective::AllReduce, Collective::AllGather, Collective::Broadcast}) {
    CHECK(Simulation(topology, kind, kind == Collective::Barrier ? 0 : 8, 0).rounds == levels);
  }
  constexpr std::size_t whole = 256 << 10;
  for (const auto kind : {Collective::AllGather, Collective::ReduceScatter}) {
    const Simulation shares(topology, kind, whole / nodes, 0);
    CHECK(shares.rounds == levels);
    CHECK(std::ranges::max(shares.sent) == whole / nodes * (nodes - 1));
  }
  const Simulation sum(topology, Collective::AllReduce, whole, 0);
  CHECK(sum.rounds <= 2 * levels);
  CHECK(std::ranges::max(sum.sent) <= whole * 21 / 10);
}

TEST_CASE("a large message is spread over a node's members") {
  const Topology topology({0, 0, 0, 0, 4, 4, 4, 4});
  CHECK(Simulation(topology, Collective::AllReduce, 4 << 20, 0).sent == std::vector<std::size_t>(8, 1 << 20));
  CHECK(Simulation(topology, Collective::AllReduce, 8, 0).sent == std::vector<std::size_t>{8, 0, 0, 0, 8, 0, 0, 0});
}

}  // namespace
