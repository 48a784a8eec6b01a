// The meshes of a whole group, all in this process, for threads to play. Nodes reach each other over loopback.
#pragma once

#include <future>
#include <random>

#include "runtime/backends/cpu/mesh/mesh.hpp"

namespace idist::detail::shm {

struct Meshes {
  // `leaders` are as for Topology.
  explicit Meshes(const std::vector<int>& leaders) : topology(leaders) {
    std::vector<int> ranks(leaders.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    std::vector<Listeners> listeners;
    for (const int rank : ranks) contacts.push_back(listeners.emplace_back(topology, rank, Network{{"lo"}}).contact);
    for (const int rank : ranks) {
      members.push_back(std::make_shared<Mesh>(topology, ranks, rank, std::move(listeners[rank]), contacts));
    }
  }

  // Runs `body` for the first `count` members at once, and returns what it returns.
  template <class Body, class Result = std::invoke_result_t<Body, int>>
  static std::vector<Result> play(int count, const Body& body) {
    std::vector<std::future<Result>> threads;
    threads.reserve(count);
    for (int member = 0; member < count; ++member) threads.push_back(std::async(std::launch::async, body, member));
    std::vector<Result> results;
    results.reserve(count);
    for (auto& thread : threads) results.push_back(thread.get());
    return results;
  }

  Topology topology;
  std::vector<Contact> contacts;
  std::vector<std::shared_ptr<Mesh>> members;
};

// Nodes of unequal sizes, whose members are interleaved. None has fewer than `least`.
inline std::vector<int> random_leaders(std::mt19937& random, int nodes, int least, int extra) {
  std::vector<int> node_of;
  for (int node = 0; node < nodes; ++node) node_of.insert(node_of.end(), least, node);
  for (; extra > 0; --extra) node_of.push_back(static_cast<int>(random() % nodes));
  std::ranges::shuffle(node_of, random);
  std::vector<int> leaders;
  leaders.reserve(node_of.size());
  for (const int node : node_of)
    leaders.push_back(static_cast<int>(std::ranges::find(node_of, node) - node_of.begin()));
  return leaders;
}

// Fixed, unless IDIST_SEED gives another.
inline unsigned long test_seed() {
  const char* stated = std::getenv("IDIST_SEED");
  return stated ? std::stoul(stated) : 1;
}

}  // namespace idist::detail::shm
