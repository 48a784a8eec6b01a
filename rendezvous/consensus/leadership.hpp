// A coordinator's right to decide, and the record that it leaves for a successor. The record is like a log whose every
// entry is the whole cluster state. It changes one step at a time, each committed before the next.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "rendezvous/consensus/election.hpp"

namespace idistrun::membership {

class Leadership {
 public:
  Leadership(Context& context, LocalState& local, const ElectionResult& victory)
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

  Leadership(const Leadership&) = delete;
  Leadership& operator=(const Leadership&) = delete;
  virtual ~Leadership() = default;

  // `candidates` for the voter set come best first.
  virtual void propose(const JobState& job_state, std::vector<Contact> candidates) {
    job_state_ = job_state;
    if (!candidates.empty()) voters_ = std::move(candidates);
    advance();
  }

  // Whether the last proposal will outlive this coordinator.
  bool is_settled() const {
    return cluster_state().old_voters.empty() && cluster_state().job_state == job_state_ &&
           cluster_state().voters == voters_ && is_committed();
  }

  // Who has yet to be sent the cluster state. Members without a vote use it only to find the voter set, and sending
  // them each one would cost the square of their number when many come or go.
  enum class Audience { nobody, voters, everyone };
  Audience take_audience() { return std::exchange(audience_, Audience::nobody); }
  const ClusterState& cluster_state() const { return *local_.cluster_state; }
  // The time since its right to decide was last confirmed.
  Duration age() const { return context_.since(confirmed()); }
  // Why it may decide no more.
  const std::optional<Disconnect>& lapse() const { return lapse_; }

  // For a node that comes from another coordinator.
  virtual bool admits(const Hello& /*hello*/) { return true; }
  virtual void attend(const NodeId& /*id*/) {}
  virtual void hear(const NodeId& /*id*/, const Message& /*message*/) {}
  virtual void depart(const NodeId& /*id*/) {}
  virtual void on(const Exchanged& /*event*/) {}
  virtual void tick() = 0;
  virtual Time deadline() const = 0;

  // Whether a voter may still need the voter set to find the way here.
  virtual bool awaits_voter() const { return false; }
  // Whether the record stays when all nodes are gone, and so has to say that the job is over.
  virtual bool outlives_job() const { return false; }

 protected:
  virtual bool is_committed() const = 0;
  virtual Time confirmed() const = 0;
  // Issues the next step towards the proposal.
  virtual void step() = 0;

  void advance() {
    while (is_committed() && !is_settled()) step();
  }

  void issue(const JobState& job_state, std::vector<Contact> voters, std::vector<Contact> old_voters = {}) {
    ClusterState& next = *local_.cluster_state;
    if (voters != next.voters || !old_voters.empty() || !next.old_voters.empty()) audience_ = Audience::everyone;
    ++next.index;
    next.job_state = job_state;
    next.voters = std::move(voters);
    next.old_voters = std::move(old_voters);
    local_.back(context_.id());
  }

  Context& context_;
  LocalState& local_;
  JobState job_state_;  // as proposed
  std::vector<Contact> voters_;
  Audience audience_ = Audience::nobody;
  std::optional<Disconnect> lapse_;
};

}  // namespace idistrun::membership
