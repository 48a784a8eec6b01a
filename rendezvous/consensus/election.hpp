// What an agent does while it has no coordinator: it looks for the one that there is, or becomes it.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "rendezvous/consensus/local_state.hpp"
#include "rendezvous/protocol/context.hpp"

namespace idistrun::membership {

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
  virtual void end() {}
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
