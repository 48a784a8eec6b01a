// A coordinator's right to decide, and the record that it leaves for a successor. The voter set or a registry keeps
// both.
//
// With a voter set this is Raft's leader, for a log whose every entry is the whole cluster state: one change at a time,
// each acknowledged by a majority, and a change of voter set through a cluster state that names both.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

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
};

inline std::string loss_of(const Contact& holder) { return holder.host + ", the coordinator, was lost"; }

class Leadership {
 public:
  Leadership(Context& context, const ElectionResult& victory);

  // `candidates` come best first. The voter set is the largest odd number of them, since a fourth adds no safety to
  // three. With a registry the voter set has no vote, and only keeps watch.
  void propose(const JobState& job_state, std::vector<Contact> candidates);
  // Whether the last proposal will outlive this coordinator.
  bool is_settled() const;
  // Who has yet to be sent the cluster state. Members without a vote use it only to find the voter set, and sending
  // them each one would cost the square of their number when many come or go.
  enum class Audience { nobody, voters, everyone };
  Audience take_audience() { return std::exchange(audience_, Audience::nobody); }
  const ClusterState& cluster_state() const { return *context_.cluster_state; }

  void acknowledge(const NodeId& id, int index);
  void echo(const NodeId& id, ClockReading stamp);
  void attend(const NodeId& id) { departed_.erase(id); }
  void depart(const NodeId& id);
  void on(const Exchanged& event);
  void lapse(std::string reason) { lapse_ = std::move(reason); }
  void tick();
  Time deadline() const;

  Duration age() const;
  const std::optional<std::string>& lapse() const { return lapse_; }

 private:
  bool by_registry() const { return context_.config.has_registry; }
  bool is_committed() const;
  Time confirmed() const;
  Time end() const;
  void advance();
  void issue(const JobState& job_state, std::vector<Contact> voters, std::vector<Contact> former);

  Context& context_;
  JobState job_state_;
  std::vector<Contact> voters_;
  Audience audience_ = Audience::nobody;
  Time confirmed_;
  Time probation_end_;  // for a winner whose voters have gone over to a later one
  std::optional<std::string> lapse_;

  std::map<NodeId, int> acknowledged_;
  std::map<NodeId, Time> echoed_;
  std::set<NodeId> departed_;

  std::int64_t version_;
  int recorded_index_ = unstated;
  std::optional<Time> writing_since_;
  Time next_write_;
  std::string registry_error_;
};

}  // namespace idistrun::membership
