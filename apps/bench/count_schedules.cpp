// count_schedules OPERATION BYTES NODES...: for each number of nodes with one rank each, prints a collective's rounds
// and the most bytes that a rank sends. BYTES is the size of its largest tensor.
#include <iostream>
#include <string>

#include "apps/bench/simulation.hpp"

int main(int argc, char** argv) {
  using bench::Collective;
  const std::map<std::string, Collective::Kind> kinds = {{"all_reduce", Collective::AllReduce},
                                                         {"reduce", Collective::Reduce},
                                                         {"reduce_scatter", Collective::ReduceScatter},
                                                         {"all_gather", Collective::AllGather},
                                                         {"broadcast", Collective::Broadcast}};
  const Collective::Kind kind = kinds.at(argv[1]);
  for (const char* count : std::span(argv, argc).subspan(3)) {
    std::vector<int> leaders(std::stoi(count));
    std::iota(leaders.begin(), leaders.end(), 0);
    const bench::Topology topology(leaders);
    const std::size_t shares = kind == Collective::ReduceScatter || kind == Collective::AllGather ? leaders.size() : 1;
    const bench::Simulation simulation(topology, kind, std::stoul(argv[2]) / shares, 0);
    std::cout << simulation.rounds << ' ' << std::ranges::max(simulation.sent) << '\n';
  }
}
