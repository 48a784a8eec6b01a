// What one member sends, receives and computes for a collective between nodes. No effects: addresses are only counted.
//
// The data is cut into pieces, which all take the same rounds, and each piece into a slice for each rail. The n-th
// members of all nodes form rail n. A slice goes through shared memory to the node's member of its rail, between the
// nodes along that rail, and through shared memory to the node's other members.
//
// Between nodes, data goes to the node that is 1, 2, 4, ... further on, round the group. That serves any number of
// nodes in as many rounds as the next power of two, with few connections. A collective with a root takes a tree,
// and only an exchange links any two members.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/backends/cpu/mesh/topology.hpp"
#include "runtime/backends/share.hpp"

namespace idist::detail::shm {

struct Move {
  // Operands are combined in their order, by the Result that follows them. A FinalResult also divides an average.
  enum Action : std::uint8_t { Operand, Result, FinalResult, Send, Receive };

  Action action;
  int round;
  int peer;
  std::span<std::byte> range;

  // Consecutive moves of which this is true travel as one frame.
  bool continues(const Move& before) const {
    return action >= Send && action == before.action && round == before.round && peer == before.peer;
  }
};

// In the order of their rounds. A round computes first, and is over once its frames have been sent and received. A
// frame may be received before its round: whatever it overwrites has been needed to make it.
using Moves = std::vector<Move>;

struct Collective {
  enum Kind : std::uint8_t { Barrier, AllReduce, Reduce, ReduceScatter, AllGather, Broadcast, Exchange };

  Kind kind;
  // They are the same, lie apart, or one is the member's own share of the other.
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::size_t bytes = 0;  // of one member's share
  int root = 0;
  // For Exchange, by member.
  std::span<const Share> outgoing{};
  std::span<const Share> incoming{};
  bool has_one_sender = false;
};

class Schedule {
 public:
  // How many pieces are under way at once.
  static constexpr std::size_t window = 4;

  Schedule(const Topology& topology, int own, const Collective& collective);

  // What one piece may use, for any collective.
  static std::size_t scratch_bytes(const Topology& topology);
  // The frames without data that every collective begins with, whatever it is. By their end, each member has heard from
  // all. They go to each node's leader, between the leaders, and back.
  static void opening(const Topology& topology, int own, Moves& moves);

  std::size_t pieces() const { return pieces_; }
  // Replaces `moves`.
  void plan(std::size_t piece, std::byte* scratch, Moves& moves) const;

 private:
  class Planner;

  const Topology& topology_;
  int own_;
  Collective collective_;
  int rails_ = 1;
  std::size_t piece_bytes_ = 0;  // of each share
  std::size_t pieces_ = 0;
  // For all_reduce: every node gets the others' sums whole, in half the rounds, and adds them itself.
  bool is_redundant_ = false;
  // Of the tree of a broadcast or a reduce. A chain takes more rounds, but no node handles the data twice.
  int children_ = 2;
};

}  // namespace idist::detail::shm
