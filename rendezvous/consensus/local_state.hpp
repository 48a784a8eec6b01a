// What one agent knows and has promised. Its elections and its leaderships come and go, and share this.
#pragma once

#include <optional>
#include <utility>

#include "rendezvous/consensus/quorum.hpp"

namespace idistrun::membership {

struct LocalState {
  int term = 0;  // it follows no coordinator of an earlier one, and votes only in later ones
  std::optional<ClusterState> cluster_state;
  // The term and index of the last cluster state in which it had a vote, by which it judges candidates. By a later one
  // it could turn down all who still need its vote, and yet not stand itself (Raft thesis, 4.2.2).
  std::pair<int, int> backed;
  Time heard;  // any coordinator, or gave a vote. No lease that this agent has backed counts from a later time
  int succeeded = unstated;    // the generation with which the job has, by another node's Goodbye or the registry
  bool is_exchanging = false;  // with the registry, which takes one request at a time

  // Owed after each change of `cluster_state`. Returns whether the agent has a vote in it.
  bool back(const NodeId& own) {
    const bool has_vote = has_a_vote(*cluster_state, own);
    if (has_vote) backed = {cluster_state->term, cluster_state->index};
    return has_vote;
  }
};

}  // namespace idistrun::membership
