// Plays the real schedules of all members of a group against each other, with no data and no sockets.
#pragma once

#include <sys/mman.h>

#include <deque>
#include <map>
#include <stdexcept>
#include <utility>

#include "runtime/backends/cpu/internode/schedule.hpp"

namespace bench {

using idist::detail::shm::Collective;
using idist::detail::shm::Move;
using idist::detail::shm::Moves;
using idist::detail::shm::Schedule;
using idist::detail::shm::Topology;

class Simulation {
 public:
  // `bytes` is one member's share. Throws std::logic_error if the members' frames do not fit together.
  Simulation(const Topology& topology, Collective::Kind kind, std::size_t bytes, int root)
      : sent(topology.size()), topology_(topology), moves_(topology.size()) {
    // Addresses only, which nothing touches.
    const std::size_t whole = bytes * topology.size();
    const std::size_t reserved = 2 * whole + Schedule::scratch_bytes(topology);
    void* space = ::mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (space == MAP_FAILED) throw std::bad_alloc();
    auto* output = static_cast<std::byte*>(space);
    callers_end_ = output + 2 * whole;

    std::vector<Schedule> schedules;
    for (int member = 0; member < topology.size(); ++member) {
      schedules.emplace_back(
          topology, member,
          Collective{kind, kind == Collective::Broadcast ? output : output + whole, output, bytes, root});
      Schedule::opening(topology, member, moves_[member]);
    }
    verdicts_ = play();
    rounds = std::ranges::max(verdicts_);
    for (std::size_t piece = 0; piece < schedules.front().pieces(); ++piece) {
      // It begins when the first has ended, which is after the opening.
      if (piece == Schedule::window) std::ranges::fill(verdicts_, 0);
      for (int member = 0; member < topology.size(); ++member) {
        schedules[member].plan(piece, output + 2 * whole, moves_[member]);
      }
      rounds = std::max(rounds, std::ranges::max(play()));
    }
    ::munmap(space, reserved);
  }

  // The longest chain of frames between nodes, each of which waits for the one before, that any piece is part of.
  int rounds = 0;
  // By member, the bytes of data to other nodes.
  std::vector<std::size_t> sent;

 private:
  struct Frame {
    std::size_t bytes;
    int arrival;
  };
  struct Progress {
    std::size_t next = 0;  // move
    int time = 0;
    int round_began = 0;
  };

  // Returns when each member is done.
  std::vector<int> play() {
    std::vector<Progress> members(moves_.size());
    for (bool has_moved = true; has_moved;) {
      has_moved = false;
      for (int member = 0; member < topology_.size(); ++member) {
        while (play_round(member, members[member])) has_moved = true;
      }
    }
    std::vector<int> times;
    for (int member = 0; member < topology_.size(); ++member) {
      if (members[member].next < moves_[member].size()) throw std::logic_error("a member waits for ever");
      times.push_back(members[member].time);
    }
    if (std::ranges::any_of(in_flight_, [](const auto& link) { return !link.second.empty(); })) {
      throw std::logic_error("a frame is never received");
    }
    return times;
  }

  // Makes a round's sends, unless `round_began` says that it has, and ends it if all its frames have come.
  bool play_round(int member, Progress& progress) {
    const std::span<const Move> rest = std::span(moves_[member]).subspan(progress.next);
    if (rest.empty()) return false;
    const std::span round(rest.begin(), std::ranges::upper_bound(rest, rest.front().round, {}, &Move::round));
    const bool is_new = std::exchange(progress.round_began, rest.front().round + 1) <= rest.front().round;
    const auto wait_for_verdict = [&](const Move& move) {
      if (!move.range.empty() && move.range.data() < callers_end_)
        progress.time = std::max(progress.time, verdicts_[member]);
    };
    for (const Move& move : round) {
      if (is_new && (move.action == Move::Result || move.action == Move::FinalResult)) wait_for_verdict(move);
    }
    std::vector<std::pair<const Move*, std::size_t>> frames;
    for (const Move& move : round) {
      if (move.action < Move::Send) continue;
      if (&move == round.data() || !move.continues(*(&move - 1))) frames.emplace_back(&move, 0);
      frames.back().second += move.range.size();
    }
    bool have_all_come = true;
    for (const auto& [move, bytes] : frames) {
      const bool is_remote = topology_.node_of(move->peer) != topology_.node_of(member);
      if (move->action == Move::Receive) have_all_come &= !in_flight_[{move->peer, member}].empty();
      if (move->action == Move::Receive || !is_new) continue;
      // Between nodes, no data overtakes a frame of the opening.
      int& opened = opened_[{member, move->peer}];
      if (verdicts_.empty() && is_remote) opened = progress.time;
      in_flight_[{member, move->peer}].push_back({bytes, std::max(progress.time, opened) + (is_remote ? 1 : 0)});
      sent[member] += is_remote ? bytes : 0;
    }
    if (!have_all_come) return is_new;
    for (const auto& [move, bytes] : frames) {
      if (move->action != Move::Receive) continue;
      std::deque<Frame>& link = in_flight_[{move->peer, member}];
      if (link.empty() || link.front().bytes != bytes) throw std::logic_error("two members differ on a frame");
      progress.time = std::max(progress.time, link.front().arrival);
      wait_for_verdict(*move);
      link.pop_front();
    }
    progress.next += round.size();
    return true;
  }

  const Topology& topology_;
  std::vector<Moves> moves_;
  const std::byte* callers_end_;
  std::vector<int> verdicts_;  // when each member's opening is over
  std::map<std::pair<int, int>, int> opened_;
  std::map<std::pair<int, int>, std::deque<Frame>> in_flight_;
};

}  // namespace bench
