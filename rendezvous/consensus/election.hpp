// What an agent does while it has no coordinator: it looks for the one that there is, or becomes it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "rendezvous/consensus/quorum.hpp"
#include "rendezvous/protocol/context.hpp"

namespace idistrun::membership {

// What one agent knows and has promised. Its elections and its leaderships come and go, and share this.
struct LocalState {
  int term = 0;  // it follows no coordinator of an earlier one, and votes only in later ones
  std::optional<ClusterState> cluster_state;
  // The term and index of the last cluster state in which it had a vote, by which it judges candidates. By a later one
  // it could turn down all who still need its vote, and yet not stand itself (Raft thesis, 4.2.2).
  std::pair<int, int> backed;
  // When it last heard any coordinator, or gave a vote. No lease that it has backed counts from a later time.
  Time heard;
  int succeeded = unstated;    // the generation with which the job has, by another node's Goodbye or the registry
  bool is_exchanging = false;  // with the registry, which takes one request at a time

  // Owed after each change of `cluster_state`. Returns whether the agent has a vote in it.
  bool back(const NodeId& own) {
    const bool has_vote = has_a_vote(*cluster_state, own);
    if (has_vote) backed = {cluster_state->term, cluster_state->index};
    return has_vote;
  }
};

// How an agent came to be coordinator.
struct ElectionResult {
  ClusterState cluster_state;  // its predecessor's last; with no voter set if there was none
  Time confirmed;
  Time vacated;              // when the workers that its predecessors allowed are sure to be gone
  std::int64_t version = 0;  // of the registry's entry, which is now its own
  std::string own_addresses;
  bool is_newcomer = false;  // it has not been part of the job that the cluster state tells of
  bool is_founder = false;   // that job has never had a generation
};

class Election {
 public:
  Election(Context& context, LocalState& local) : context_(context), local_(local) {}
  Election(const Election&) = delete;
  Election& operator=(const Election&) = delete;
  virtual ~Election() = default;

  // Returns whether the event was its own.
  virtual bool take(const Event& event) = 0;
  virtual void tick() = 0;
  virtual Time deadline() const = 0;
  virtual std::optional<VoteResponse> vote(const VoteRequest& /*request*/) { return std::nullopt; }

  // The port of an agent that it has led to refuses calls.
  virtual void note_refusal(const NodeId& /*id*/) {}

  // What it has come to. It goes on after a lead, which may be stale.
  std::optional<Contact> lead;
  std::optional<ElectionResult> won;
  std::optional<std::string> dead_end;
  std::string status;

 protected:
  Context& context_;
  LocalState& local_;
};

std::unique_ptr<Election> elect_by_raft(Context& context, LocalState& local);
std::unique_ptr<Election> elect_by_registry(Context& context, LocalState& local, std::optional<JobState> job_state,
                                            Time lease_start);

}  // namespace idistrun::membership
