#include "runtime/backends/cpu/internode/schedule.hpp"

#include <bit>
#include <stdexcept>
#include <utility>

namespace idist::detail::shm {
namespace {

using Range = std::span<std::byte>;

// Cuts fall on cache lines, and so between elements.
constexpr std::size_t unit_bytes = 64;
// Large enough to make a system call's cost small, and small enough to be still in the cache when it is needed.
constexpr std::size_t slice_bytes = 256 << 10;
// A round takes about as long as sending this much. So less is not worth another rail, nor worth saving by more rounds.
constexpr std::size_t round_bytes = 64 << 10;
// Data that its receiver neither passes on nor adds gains from larger pieces. If it goes one way only, a full socket
// also has the kernel send on the receiver's acknowledgements, and not in the caller's time.
constexpr std::size_t two_way_bytes = 1 << 20;
constexpr std::size_t one_way_bytes = 16 << 20;
constexpr std::size_t usual_scratch_bytes = 2 << 20;

std::size_t levels_of(const Topology& topology) { return std::bit_width(topology.nodes() - 1U); }

// A piece keeps a slice from each member of the node, and up to one from each round between nodes. A redundant
// all_reduce keeps up to round_bytes more.
std::size_t slices_kept(const Topology& topology) { return topology.largest_node + levels_of(topology) + 1; }

Range part_of(const std::byte* data, std::size_t offset, std::size_t bytes) {
  // An input is only ever an operand, or sent.
  return {const_cast<std::byte*>(data) + offset, bytes};
}

}  // namespace

// Plans one piece. A slice consists of blocks, each of which has a home on some node: a block for each member if they
// all have a share, and else one for each node, or just one.
class Schedule::Planner {
 public:
  Planner(const Schedule& schedule, std::size_t piece, std::byte* scratch, Moves& moves)
      : schedule_(schedule),
        call_(schedule.collective_),
        topology_(schedule.topology_),
        start_(piece * schedule.piece_bytes_),
        bytes_(std::min(schedule.piece_bytes_, call_.bytes - start_)),
        scratch_(scratch, scratch_bytes(topology_)),
        moves_(moves) {
    if (has_shares_) blocks_ = topology_.size();
    if (call_.kind == Collective::AllReduce && !schedule.is_redundant_) blocks_ = nodes_;
    held_.resize(std::max(blocks_, schedule.is_redundant_ ? nodes_ : 1));
    // Each begins with the next, so that they do not all turn to one member at once.
    for (std::size_t turn = 1; turn < neighbours_.size(); ++turn) {
      others_.push_back(neighbours_[(rail_ + turn) % neighbours_.size()]);
    }
  }

  void all_reduce() {
    collect();
    if (is_on_rail_ && schedule_.is_redundant_) {
      std::swap(held_[0], held_[node_]);
      circulate([&](int) { return take_scratch(held_[node_].size()); });
      for (int node = 0; node < nodes_; ++node) add(Move::Operand, own_, held_[node]);
      add(Move::FinalResult, own_, held_[0] = in(call_.output, rail_, 0));
    } else if (is_on_rail_) {
      const auto in_output = [&](int block) { return in(call_.output, rail_, block); };
      reduce_to_homes(in_output);
      circulate(in_output);
    }
    spread();
  }

  void reduce_scatter() {
    collect();
    if (is_on_rail_) {
      reduce_to_homes([&](int block) { return block == own_ ? in(call_.output, rail_, 0) : Range(); });
      for (const int member : others_) add(Move::Send, member, held_[member]);
    }
    for_other_rails([&](int rail) { add(Move::Receive, neighbours_[rail], in(call_.output, rail, 0)); });
  }

  void all_gather() {
    for_other_rails([&](int rail) { add(Move::Send, neighbours_[rail], in(call_.input, rail, 0)); });
    if (is_on_rail_) {
      held_[own_] = in(call_.input, rail_, 0);
      for (const int member : others_) add(Move::Receive, member, held_[member] = room_for(member));
      ++round_;
      circulate([&](int block) { return room_for(block); });
    }
    spread();
    for (int member = 0; is_on_rail_ && member < blocks_; ++member)
      copy(held_[member], in(call_.output, rail_, member));
  }

  void broadcast() {
    const bool is_root = own_ == call_.root;
    if (is_root) for_other_rails([&](int rail) { add(Move::Send, neighbours_[rail], in(call_.input, rail, 0)); });
    if (is_on_rail_) {
      held_[0] = is_root ? in(call_.input, rail_, 0) : room_for(0);
      if (!is_root) add(Move::Receive, parent(), held_[0]);
      ++round_;
      for_children([&](int child, bool) { add(Move::Send, child, held_[0]); });
    }
    spread(/*except=*/call_.root);
    ++round_;
    if (is_on_rail_) copy(held_[0], in(call_.output, rail_, 0));
  }

  void reduce() {
    const bool is_root = own_ == call_.root;
    collect();
    if (is_on_rail_) {
      for_children([&](int child, bool is_last) {
        const Range received = take_scratch(held_[0].size());
        add(Move::Receive, child, received);
        ++round_;
        merge(0, received, is_last && is_root ? in(call_.output, rail_, 0) : received, is_last && place_in_tree_ == 0);
      });
      if (!is_root) add(Move::Send, parent(), held_[0]);
    }
    if (is_root) for_other_rails([&](int rail) { add(Move::Receive, neighbours_[rail], in(call_.output, rail, 0)); });
  }

  // An empty share travels too, so that its receiver can check its size.
  void exchange() {
    const int size = topology_.size();
    const auto move = [&](Move::Action action, int peer, const Share& share) {
      if (share && (start_ == 0 || start_ < share->size())) moves_.push_back({action, 0, peer, part_in_piece(*share)});
    };
    for (int distance = 1; distance < size; ++distance) {
      const int to = (own_ + distance) % size;
      const int from = (own_ + size - distance) % size;
      move(Move::Send, to, call_.outgoing[to]);
      move(Move::Receive, from, call_.incoming[from]);
    }
    ++round_;
    if (const Share& kept = call_.outgoing[own_]; kept && start_ < kept->size()) {
      copy(part_in_piece(*kept), part_in_piece(*call_.incoming[own_]));
    }
  }

 private:
  // Adds up the inputs of the node's members, each slice on the member of its rail.
  void collect() {
    for_other_rails([&](int rail) {
      for (int block = 0; block < blocks_; ++block) add(Move::Send, neighbours_[rail], in(call_.input, rail, block));
    });
    if (!is_on_rail_) return;
    std::size_t slice = 0;
    for (int block = 0; block < blocks_; ++block) slice += (held_[block] = in(call_.input, rail_, block)).size();
    if (neighbours_.size() == 1) return;
    const Range received = take_scratch(slice * neighbours_.size());
    const auto from = [&](int member) { return received.subspan(topology_.local_of(member) * slice, slice); };
    for (const int member : others_) add(Move::Receive, member, from(member));
    ++round_;
    for (std::size_t block = 0, offset = 0; std::cmp_less(block, blocks_); offset += held_[block++].size()) {
      const auto block_from = [&](int member) { return from(member).subspan(offset, held_[block].size()); };
      for (const int member : neighbours_) add(Move::Operand, own_, member == own_ ? held_[block] : block_from(member));
      add(Move::Result, own_, held_[block] = block_from(own_));
    }
  }

  // In the round of each distance, a node passes on its sums for the homes that lie an odd multiple of that further on.
  // So it sends each block once. A finished block goes to `place`, if that is not empty.
  template <class Place>
  void reduce_to_homes(const Place& place) {
    for (int distance = 1; distance < nodes_; distance *= 2) {
      const auto for_homes = [&](int shift, const auto& action) {
        for (int ahead = distance; ahead < nodes_; ahead += 2 * distance) for_blocks_at(node_ + ahead - shift, action);
      };
      for_homes(0, [&](int block) { add(Move::Send, on_rail(distance), held_[block]); });
      Range received = scratch_;
      for_homes(distance,
                [&](int block) { add(Move::Receive, on_rail(-distance), take_scratch(held_[block].size())); });
      ++round_;
      const bool is_last = 2 * distance >= nodes_;
      for_homes(distance, [&](int block) {
        const Range part = received.first(held_[block].size());
        received = received.subspan(part.size());
        merge(block, part, is_last && !place(block).empty() ? place(block) : part, is_last);
      });
    }
  }

  // Gives every node the blocks of all homes. Each round doubles what a node has: its own, and those before it.
  template <class Place>
  void circulate(const Place& place) {
    for (int distance = 1; distance < nodes_; distance *= 2, ++round_) {
      const int count = std::min(distance, nodes_ - distance);
      for (int node = node_ - count + 1; node <= node_; ++node) {
        for_blocks_at(node, [&](int block) { add(Move::Send, on_rail(distance), held_[block]); });
      }
      for (int node = node_ - distance - count + 1; node <= node_ - distance; ++node) {
        for_blocks_at(node, [&](int block) { add(Move::Receive, on_rail(-distance), held_[block] = place(block)); });
      }
    }
  }

  // Gives the node's members all slices.
  void spread(int except = -1) {
    for (const int member : others_) {
      if (!is_on_rail_ || member == except) continue;
      for (int block = 0; block < blocks_; ++block) add(Move::Send, member, held_[block]);
    }
    if (own_ == except) return;
    for_other_rails([&](int rail) {
      for (int block = 0; block < blocks_; ++block)
        add(Move::Receive, neighbours_[rail], in(call_.output, rail, block));
    });
  }

  void merge(int block, Range received, Range result, bool is_final) {
    add(Move::Operand, own_, received);
    add(Move::Operand, own_, held_[block]);
    add(is_final ? Move::FinalResult : Move::Result, own_, held_[block] = result);
  }

  void copy(Range from, Range to) {
    if (from.data() == to.data()) return;
    add(Move::Operand, own_, from);
    add(Move::Result, own_, to);
  }

  void add(Move::Action action, int peer, Range range) {
    if (range.empty()) return;
    const Move move{action, round_, peer, range};
    Range* before = !moves_.empty() && move.continues(moves_.back()) ? &moves_.back().range : nullptr;
    if (before && before->data() + before->size() == range.data()) {
      *before = {before->data(), before->size() + range.size()};
    } else {
      moves_.push_back(move);
    }
  }

  // Where a block lies in a caller's buffer. Block 0 also serves for a buffer of one share.
  Range in(const std::byte* buffer, int rail, int block) const {
    const auto cut = [](std::size_t bytes, std::size_t index, std::size_t parts) {
      const std::size_t units = (bytes + unit_bytes - 1) / unit_bytes;
      const auto start_of = [&](std::size_t part) { return std::min(bytes, units * part / parts * unit_bytes); };
      return std::pair(start_of(index), start_of(index + 1) - start_of(index));
    };
    const auto [slice_offset, slice] = cut(bytes_, rail, schedule_.rails_);
    const auto [offset, bytes] = has_shares_ ? std::pair(block * call_.bytes, slice) : cut(slice, block, blocks_);
    return part_of(buffer, start_ + slice_offset + offset, bytes);
  }

  // For a block of the output that this member passes on. The output itself must wait for the opening, which the first
  // pieces would overtake, except between two members.
  Range room_for(int block) {
    const Range final = in(call_.output, rail_, block);
    return start_ < window * schedule_.piece_bytes_ && topology_.size() > 2 ? take_scratch(final.size()) : final;
  }

  Range part_in_piece(Range share) const {
    return share.subspan(start_, std::min(schedule_.piece_bytes_, share.size() - start_));
  }

  Range take_scratch(std::size_t bytes) {
    if (bytes > scratch_.size()) throw std::logic_error("a collective's schedule exceeds its buffers");
    return std::exchange(scratch_, scratch_.subspan(bytes)).first(bytes);
  }

  int wrap(int node) const { return (node % nodes_ + nodes_) % nodes_; }
  int on_rail(int distance) const { return topology_.members_of(wrap(node_ + distance))[rail_]; }

  int parent() const {
    return place_in_tree_ == 0 ? call_.root : on_rail((place_in_tree_ - 1) / schedule_.children_ - place_in_tree_);
  }

  // Also says which is the last.
  template <class Action>
  void for_children(const Action& action) const {
    const int first = place_in_tree_ * schedule_.children_ + 1;
    const int end = std::min(first + schedule_.children_, nodes_);
    for (int child = first; child < end; ++child) action(on_rail(child - place_in_tree_), child + 1 == end);
  }

  template <class Action>
  void for_blocks_at(int node, const Action& action) const {
    if (!has_shares_) return action(wrap(node));
    for (const int member : topology_.members_of(wrap(node))) action(member);
  }

  template <class Action>
  void for_other_rails(const Action& action) const {
    for (int rail = 0; rail < schedule_.rails_; ++rail) {
      if (rail != rail_) action(rail);
    }
  }

  const Schedule& schedule_;
  const Collective& call_;
  const Topology& topology_;
  const int own_ = schedule_.own_;
  const int node_ = topology_.node_of(own_);
  const int nodes_ = topology_.nodes();
  const std::span<const int> neighbours_ = topology_.members_of(node_);
  const int rail_ = topology_.local_of(own_);
  const bool is_on_rail_ = rail_ < schedule_.rails_;
  const int place_in_tree_ = wrap(node_ - topology_.node_of(call_.root));
  const bool has_shares_ = call_.kind == Collective::ReduceScatter || call_.kind == Collective::AllGather;
  const std::size_t start_;
  const std::size_t bytes_;
  int blocks_ = 1;
  std::vector<int> others_;  // of the node

  Range scratch_;  // what is left of it
  Moves& moves_;
  int round_ = 0;
  std::vector<Range> held_;  // by block: where this member has it, or its sum so far
};

Schedule::Schedule(const Topology& topology, int own, const Collective& collective)
    : topology_(topology), own_(own), collective_(collective) {
  const Collective::Kind kind = collective.kind;
  if (kind == Collective::Exchange) {
    piece_bytes_ = collective.has_one_sender ? one_way_bytes : two_way_bytes;
    pieces_ = 1;
    for (const auto shares : {collective.outgoing, collective.incoming}) {
      for (const Share& share : shares)
        pieces_ = std::max(pieces_, share ? (share->size() + piece_bytes_ - 1) / piece_bytes_ : 0);
    }
  }
  if (collective.bytes == 0) return;
  const std::size_t nodes = topology.nodes();
  const std::size_t levels = levels_of(topology);
  const std::size_t shares = kind == Collective::ReduceScatter || kind == Collective::AllGather ? topology.size() : 1;
  const std::size_t whole = collective.bytes * shares;
  rails_ = static_cast<int>(std::clamp<std::size_t>(whole / round_bytes, 1, topology.smallest_node));
  is_redundant_ = kind == Collective::AllReduce && (nodes == 2 || (nodes - 1) * whole <= round_bytes);
  const bool has_root = kind == Collective::Broadcast || kind == Collective::Reduce;
  if ((nodes - 2) * slice_bytes <= whole) children_ = 1;

  // The more rounds a piece takes, the more it must carry.
  const std::size_t slice =
      std::min(slice_bytes * (has_root ? 1 : levels), (scratch_bytes(topology) - round_bytes) / slices_kept(topology));
  piece_bytes_ = rails_ * std::max(unit_bytes, slice / shares / unit_bytes * unit_bytes);
  if (topology.size() == 2 && kind == Collective::AllGather) piece_bytes_ = two_way_bytes;
  if (topology.size() == 2 && kind == Collective::Broadcast) piece_bytes_ = one_way_bytes;
  pieces_ = (collective.bytes + piece_bytes_ - 1) / piece_bytes_;
}

std::size_t Schedule::scratch_bytes(const Topology& topology) {
  return std::max(usual_scratch_bytes, slices_kept(topology) * topology.size() * unit_bytes + round_bytes);
}

void Schedule::opening(const Topology& topology, int own, Moves& moves) {
  moves.clear();
  const std::span<const int> neighbours = topology.neighbours_of(own);
  if (own != neighbours.front()) {
    moves = {{Move::Send, 0, neighbours.front()}, {Move::Receive, 0, neighbours.front()}};
    return;
  }
  const int nodes = topology.nodes();
  const auto leader_at = [&](int shift) { return topology.members_of((topology.node_of(own) + shift) % nodes)[0]; };
  for (const int member : neighbours.subspan(1)) moves.push_back({Move::Receive, 0, member});
  int round = 1;
  for (int distance = 1; distance < nodes; distance *= 2, ++round) {
    moves.push_back({Move::Send, round, leader_at(distance)});
    moves.push_back({Move::Receive, round, leader_at(nodes - distance)});
  }
  for (const int member : neighbours.subspan(1)) moves.push_back({Move::Send, round, member});
}

void Schedule::plan(std::size_t piece, std::byte* scratch, Moves& moves) const {
  moves.clear();
  Planner planner(*this, piece, scratch, moves);
  if (collective_.kind == Collective::AllReduce) planner.all_reduce();
  if (collective_.kind == Collective::Reduce) planner.reduce();
  if (collective_.kind == Collective::ReduceScatter) planner.reduce_scatter();
  if (collective_.kind == Collective::AllGather) planner.all_gather();
  if (collective_.kind == Collective::Broadcast) planner.broadcast();
  if (collective_.kind == Collective::Exchange) planner.exchange();
}

}  // namespace idist::detail::shm
