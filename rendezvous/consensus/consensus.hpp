// How the agents agree on a coordinator, and on the state that it leaves to a successor. It is the only owner of the
// term and of that state. Raft among a few of the nodes is one way, and an entry in a registry the other.
#pragma once

#include <memory>
#include <optional>

#include "rendezvous/consensus/election.hpp"
#include "rendezvous/consensus/leadership.hpp"

namespace idistrun::membership {

class Consensus {
 public:
  explicit Consensus(Context& context) : context_(context), local_{.heard = context.now} {}
  Consensus(const Consensus&) = delete;
  Consensus& operator=(const Consensus&) = delete;
  virtual ~Consensus() = default;

  // Null if there is nothing to go by but the endpoints. `job_state` is what the agent knows of a job that it has been
  // part of, and `lease_start` is when its last lease began.
  virtual std::unique_ptr<Election> elect(std::optional<JobState> job_state, Time lease_start) = 0;
  virtual std::unique_ptr<Leadership> lead(const ElectionResult& victory) = 0;

  // Whether nodes find the job at its endpoints. It can then be gathered twice, and needs its port to be found again.
  virtual bool meets_at_endpoints() const = 0;
  // Whether an election may need this agent.
  virtual bool is_voter() const = 0;
  // Whether a coordinator of that term has been replaced.
  virtual bool is_outdated(int term) const = 0;
  // How long a successor may need, once the coordinator is known to be lost.
  virtual Duration succession_time() const = 0;

  int term() const { return local_.term; }
  const std::optional<ClusterState>& cluster_state() const { return local_.cluster_state; }
  bool is_of(const NodeId& job) const { return cluster_state() && cluster_state()->job == job; }
  int succeeded() const { return local_.succeeded; }

  // Returns whether the coordinator is owed an acknowledgement.
  bool adopt(const ClusterState& cluster_state) {
    local_.cluster_state = cluster_state;
    local_.term = std::max(local_.term, cluster_state.term);
    return local_.back(context_.id());
  }
  void note_contact() { local_.heard = context_.now; }
  void note_exchange() { local_.is_exchanging = false; }
  void note_success(const NodeId& job, int generation) {
    if (is_of(job)) local_.succeeded = std::max(local_.succeeded, generation);
  }
  void forget_job() { local_ = {.heard = local_.heard, .is_exchanging = local_.is_exchanging}; }

 protected:
  Context& context_;
  LocalState local_;
};

std::unique_ptr<Consensus> raft_consensus(Context& context);
std::unique_ptr<Consensus> registry_consensus(Context& context);

}  // namespace idistrun::membership
