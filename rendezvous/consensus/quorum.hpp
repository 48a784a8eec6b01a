// Majorities of a cluster state's voter set, and of its former one.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "rendezvous/protocol/messages.hpp"

namespace idistrun::membership {

inline constexpr std::size_t voter_limit = 5;

// The highest value that a majority of each voter set has reached. For truth values: whether both majorities agree.
template <class Of>
auto by_majority(const ClusterState& state, Of value_of) {
  const auto in = [&](const std::vector<Contact>& voters) {
    std::vector<decltype(value_of(NodeId()))> values;
    values.reserve(voters.size());
    for (const Contact& each : voters) values.push_back(value_of(each.id));
    std::sort(values.begin(), values.end(), std::greater());
    return static_cast<typename decltype(values)::value_type>(values.at(values.size() / 2));
  };
  return state.old_voters.empty() ? in(state.voters) : std::min(in(state.voters), in(state.old_voters));
}

inline bool is_among(const std::vector<Contact>& voters, const NodeId& id) {
  return std::ranges::any_of(voters, [&](const Contact& each) { return each.id == id; });
}

inline bool has_a_vote(const ClusterState& cluster_state, const NodeId& id) {
  return is_among(cluster_state.voters, id) || is_among(cluster_state.old_voters, id);
}

// A node without a vote never becomes coordinator on this cluster state, so it is spared the sampled nodes, which are
// most of it.
inline ClusterState cluster_state_for(const NodeId& id, const ClusterState& state) {
  if (has_a_vote(state, id)) return state;
  return {state.job,    state.term,      state.index, state.leader, {.serves_store = state.job_state.serves_store},
          state.voters, state.old_voters};
}

}  // namespace idistrun::membership
