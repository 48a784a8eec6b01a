// The coordinator's books on one generation: who takes part, and what is known of how it ends.
#pragma once

#include <climits>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "rendezvous/protocol/judge.hpp"
#include "rendezvous/session/server_sessions.hpp"

namespace idistrun::membership {

class Generation {
 public:
  Generation() = default;
  explicit Generation(std::map<PeerId, Start> starts) : busy_(starts.size()) {
    for (auto& [peer, start] : starts) {
      by_node_rank_[start.place.node_rank] = peer;
      participations_[peer] = {std::move(start)};
    }
  }

  struct Participation {
    Start start;
    bool is_over = false;
    std::optional<Evidence> evidence;
    int failure_order = INT_MAX;
  };

  const std::map<PeerId, Participation>& participations() const { return participations_; }
  const std::map<int, PeerId>& by_node_rank() const { return by_node_rank_; }
  bool has(PeerId peer) const { return participations_.contains(peer); }
  bool is_busy(PeerId peer) const { return has(peer) && !participations_.at(peer).is_over; }
  bool has_store(PeerId peer) const {
    return has(peer) && participations_.at(peer).start.place.node_rank == participations_.at(peer).start.store_node;
  }
  bool is_over() const { return busy_ == 0; }
  bool is_ending() const { return busy_ < participations_.size() || has_failures(); }
  bool has_failures() const { return failures_ > 0; }
  int world_size() const { return participations_.begin()->second.start.world_size; }

  void note_failure(PeerId peer) {
    if (int& order = participations_.at(peer).failure_order; order == INT_MAX) order = failures_++;
  }
  // Without evidence if the node is lost.
  void note_end(PeerId peer, std::optional<Evidence> evidence) {
    participations_.at(peer).is_over = true;
    participations_.at(peer).evidence = std::move(evidence);
    --busy_;
  }

  // Of nodes whose workers have succeeded, and left something running.
  void note_lingering(PeerId peer) { lingering_.insert(peer); }
  bool end_lingering(PeerId peer) { return lingering_.erase(peer) > 0; }
  bool lingers() const { return !lingering_.empty(); }

  // Nodes that reported a failure come first, in the order in which they did.
  std::vector<Evidence> evidence() const {
    std::multimap<int, Evidence> ordered;
    for (const auto& [_, participation] : participations_) {
      if (participation.evidence) ordered.emplace(participation.failure_order, *participation.evidence);
    }
    std::vector<Evidence> all;
    all.reserve(ordered.size());
    for (auto& [_, each] : ordered) all.push_back(std::move(each));
    return all;
  }

  std::optional<PeerId> node_of(int rank) const {
    for (const auto& [peer, participation] : participations_) {
      const NodeAssignment& place = participation.start.place;
      if (rank >= place.first_rank && rank < place.first_rank + place.workers) return peer;
    }
    return std::nullopt;
  }

 private:
  std::map<PeerId, Participation> participations_;
  std::map<int, PeerId> by_node_rank_;
  std::set<PeerId> lingering_;
  std::size_t busy_ = 0;
  int failures_ = 0;
};

}  // namespace idistrun::membership
