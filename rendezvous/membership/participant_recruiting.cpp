// The part of Participant that finds other gatherings of the same job, and makes them one.
#include <tuple>

#include "rendezvous/membership/participant.hpp"

namespace idistrun::membership {

std::optional<Invite> Participant::own_invite() const {
  Hello own = context_.config.hello;
  // There is no merging into a job that is over.
  if (consensus_->cluster_state() && !(coordinator_ && coordinator_->is_finished()))
    own.job = consensus_->cluster_state()->job;
  if (coordinator_) {
    return Invite{{own.id, own.host, "", own.peer_port != 0 ? own.peer_port : context_.job_port},
                  coordinator_->has_begun() ? Invite::started : own_endpoint_.value_or(0),
                  own};
  }
  if (is_adrift()) return Invite{.terms = own};
  if (!is_welcome_) return std::nullopt;
  // A coordinator that has not started speaks for itself.
  return Invite{session_->coordinator_for_others(), member_.has_begun() ? Invite::started : Invite::lowest, own};
}

void Participant::weigh(Invite invite, const Route& route) {
  if (!coordinator_ || coordinator_->is_finished() || !consensus_->meets_at_endpoints()) return;
  const Invite own = *own_invite();
  const Hello& other = invite.terms;
  const auto contradiction = coordinator_->contradiction(other);
  if (invite.coordinator.id == context_.id() || other.run_id != own.terms.run_id) return;
  if (invite.coordinator.address.empty()) invite.coordinator.address = route.address;
  if (coordinator_->has_begun()) {
    if (!contradiction && consensus_->cluster_state()) meet_twin(invite);
    return;
  }
  if (std::tie(invite.precedence, invite.coordinator.id) >= std::tie(own.precedence, own.coordinator.id)) return;
  if (contradiction) {
    // With no id, the endpoint may have passed to an unrelated job.
    if (other.run_id.empty() && (other.bounds != own.terms.bounds || other.program != own.terms.program)) return;
    return member_.end_with(node_failure(Finish::Kind::refused, *contradiction));
  }
  if (invite.coordinator.id.empty()) return coordinator_->hold_back(invite.terms.host);
  step_down({.gone = false});
  follow(invite.coordinator);
}

// Two jobs of one id have started apart. All agree on which is the older, and that one goes on.
void Participant::meet_twin(const Invite& invite) {
  const NodeId& job = invite.terms.job;
  if (job.empty() || invite.coordinator.id.empty() || job == consensus_->cluster_state()->job) return;
  if (job < consensus_->cluster_state()->job) return merge({consensus_->cluster_state()->job, invite.coordinator});
  if (recruiter_) recruiter_->call(invite.coordinator);
}

void Participant::merge(const Merge& message) {
  merged_[message.job] = message;
  for (auto& [_, earlier] : merged_) earlier.coordinator = message.coordinator;
  const Time lease_start = is_welcome_ ? session_->lease_start() : member_.lease_start();
  if (coordinator_) {
    coordinator_->announce(message);
    step_down({.gone = false});
  }
  drop_session({.gone = false});
  election_.reset();
  member_.forsake_job(message.coordinator.host, lease_start);
  consensus_->forget_job();
  if (member_.wants_coordinator()) follow(message.coordinator);
}

bool Participant::is_adrift() const {
  return !coordinator_ && consensus_->cluster_state() && member_.wants_coordinator() &&
         (!is_welcome_ || session_->is_in_doubt());
}

void Participant::advance_recruiter() {
  bool recruits = false;
  if (coordinator_ && !coordinator_->has_begun()) {
    recruits = context_.config.endpoints.size() > 1;
  } else if (consensus_->cluster_state() && consensus_->cluster_state()->job_state.serves_store) {
    recruits = coordinator_ || (is_adrift() && consensus_->is_voter());
  }
  if (!recruits || !consensus_->meets_at_endpoints() || (coordinator_ && coordinator_->is_finished()))
    return recruiter_.reset();
  if (!recruiter_) recruiter_.emplace(context_, own_endpoint_);
  recruiter_->tick();
}

}  // namespace idistrun::membership
