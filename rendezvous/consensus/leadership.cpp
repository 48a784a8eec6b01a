#include "rendezvous/consensus/leadership.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace idistrun::membership {

Leadership::Leadership(Context& context, LocalState& local, const ElectionResult& victory)
    : context_(context),
      local_(local),
      job_state_(victory.cluster_state.job_state),
      voters_(victory.cluster_state.voters) {
  ClusterState& first = local.cluster_state.emplace(victory.cluster_state);
  first.term = local.term = std::max(local.term, 1);  // a founder has had no election
  first.leader = context.own_contact(victory.own_addresses);
  if (first.job.empty()) {
    first.job = fmt::format("{:016}-{}", (context.config.time_of_day + context.stamp()).count(), context.id());
  }
  if (voters_.empty()) voters_ = {first.leader};
}

void Leadership::propose(const JobState& job_state, std::vector<Contact> candidates) {
  job_state_ = job_state;
  if (!candidates.empty()) voters_ = std::move(candidates);
  advance();
}

bool Leadership::is_settled() const {
  return cluster_state().old_voters.empty() && cluster_state().job_state == job_state_ &&
         cluster_state().voters == voters_ && is_committed();
}

void Leadership::advance() {
  while (is_committed() && !is_settled()) step();
}

void Leadership::issue(const JobState& job_state, std::vector<Contact> voters, std::vector<Contact> old_voters) {
  ClusterState& next = *local_.cluster_state;
  if (voters != next.voters || !old_voters.empty() || !next.old_voters.empty()) audience_ = Audience::everyone;
  ++next.index;
  next.job_state = job_state;
  next.voters = std::move(voters);
  next.old_voters = std::move(old_voters);
  local_.back(context_.id());
}

}  // namespace idistrun::membership
