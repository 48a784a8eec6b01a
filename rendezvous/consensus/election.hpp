// What an agent does while it has no coordinator: it looks for the one that there is, or becomes it.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "rendezvous/consensus/leadership.hpp"
#include "rendezvous/protocol/context.hpp"

namespace idistrun::membership {

class Election {
 public:
  explicit Election(Context& context) : context_(context) {}
  Election(const Election&) = delete;
  Election& operator=(const Election&) = delete;
  virtual ~Election() = default;

  // Returns whether the event was its own.
  virtual bool take(const Event& event) = 0;
  virtual void tick() = 0;
  virtual Time deadline() const = 0;
  virtual void end() {}
  virtual std::optional<VoteResponse> vote(const VoteRequest& /*vote request*/) { return std::nullopt; }

  // The port of an agent that it has led to refuses calls.
  virtual void note_refusal(const NodeId& /*id*/) {}

  // What it has come to. It goes on after a lead, which may be stale.
  std::optional<Contact> lead;
  std::optional<ElectionResult> won;
  std::optional<std::string> dead_end;
  std::string status;

 protected:
  Context& context_;
};

// For an agent that has a cluster state.
std::unique_ptr<Election> elect_by_raft(Context& context);

// `job_state` is what the agent knows of a job that it has been part of.
std::unique_ptr<Election> elect_by_registry(Context& context, std::optional<JobState> job_state);

}  // namespace idistrun::membership
