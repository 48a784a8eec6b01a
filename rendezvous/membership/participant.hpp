// One agent's whole part in membership, as a pure state machine: events and the time go in, actions come out.
//
// It always has a Member. That has a ClientSession to a coordinator, or else the agent searches for one or takes part
// in an Election. The coordinator's own member calls it like any other. The caller starts with a Tick, performs actions
// in order, and sends Tick at deadline(). participant_recruiting.cpp deals with other gatherings of the same job.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "rendezvous/consensus/consensus.hpp"
#include "rendezvous/membership/coordinator.hpp"
#include "rendezvous/membership/death_watch.hpp"
#include "rendezvous/membership/member.hpp"
#include "rendezvous/membership/recruiter.hpp"

namespace idistrun::membership {

class Participant {
 public:
  Participant(Config config, Time now);
  Participant(const Participant&) = delete;
  Participant& operator=(const Participant&) = delete;

  std::vector<Action> step(const Event& event, Time now);
  std::optional<Time> deadline() const;

 private:
  void route(const Event& event);
  bool take_for_session(const Event& event);
  bool take_for_recruiter(const Event& event);
  void on(const Listening& event);
  void on(const Found& event);
  void on(const Received& event);
  void answer(const Received& event, const VoteRequest& request);

  std::optional<Invite> own_invite() const;
  void note_mismatch(const std::string& how);
  void weigh(Invite invite, const Route& route);
  void meet_twin(const Invite& invite);
  void merge(const Merge& message);
  void advance_recruiter();
  bool is_adrift() const;

  void advance_coordinator();
  void advance_session();
  void advance_watch();
  void advance_search();
  void follow(const Contact& coordinator);
  void take_office(const std::optional<ElectionResult>& victory);
  void step_down(const Goodbye& goodbye);
  void drop_session(const Goodbye& goodbye);

  Context context_;
  std::unique_ptr<Consensus> consensus_;
  std::optional<ClientSession> session_;
  Member member_;
  std::optional<Coordinator> coordinator_;
  std::optional<Recruiter> recruiter_;
  std::unique_ptr<Election> election_;
  DeathWatch watch_;
  std::map<NodeId, Merge> merged_;  // for the nodes of its former jobs that have missed it
  std::optional<int> own_endpoint_;
  bool is_welcome_ = false;
  bool is_searching_ = false;
  bool is_retired_ = false;
  Time deadline_;
};

}  // namespace idistrun::membership
