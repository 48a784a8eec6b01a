// The job's one decision maker.
//
//   gathering -> recording -> running -> stopping -> finished
//       ^-----------------------------------'
//
// A generation starts only when every node has reported the last one gone or has been out of touch for long enough,
// and, in an elastic job, when its number is on record for a successor. Messages about other generations are ignored.
// coordinator.cpp deals with nodes and what they say, and coordinator_generations.cpp with what follows from that.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "rendezvous/consensus/leadership.hpp"
#include "rendezvous/membership/generation.hpp"
#include "rendezvous/membership/roster.hpp"
#include "rendezvous/membership/stale_workers.hpp"
#include "rendezvous/protocol/signal_merger.hpp"
#include "rendezvous/session/server_sessions.hpp"

namespace idistrun::membership {

// How long the victims of a failure may be all that is known, before the others are stopped anyway.
inline constexpr std::chrono::seconds culprit_wait{5};
// How long workers that may be saving after the pause signal are not stopped for a node that joins.
inline constexpr std::chrono::seconds saving_time{60};
// A node that has been to blame this often gives its place to a spare.
inline constexpr int failures_until_swapped = 2;

class Coordinator {
 public:
  // Without an accession it founds a job.
  Coordinator(Context& context, const std::optional<ElectionResult>& victory);

  void admit(ConnectionId connection, const Hello& hello, const Route& route);
  void resume(ConnectionId connection, const Resume& message) { sessions_.resume(connection, message); }
  // A node on `host` says that this job has started elsewhere, and has no coordinator for now.
  void hold_back(const std::string& host);
  // Returns whether the event was its own.
  bool take(const Event& event);
  // Owed after every other call, and at the deadline.
  void advance();
  Time deadline() const;
  // As the last word before end().
  void announce(const Merge& merge) { sessions_.broadcast(merge); }
  void end(const Goodbye& goodbye);

  bool has_begun() const { return has_begun_; }
  bool is_finished() const { return phase_ == Phase::finished; }
  // Every node has had the last word.
  bool is_done() const;
  // Why it may decide no more.
  std::optional<std::string> lapse() const;
  // Why it is a node of another job.
  std::optional<std::string> contradiction(const Hello& hello) const { return roster_.contradiction(hello); }

 private:
  enum class Phase { gathering, recording, running, stopping, finished };

  void hear(PeerId peer, const Message& message);
  void on(PeerId peer, const Failed& message);
  void on(PeerId peer, const Done& message);
  void on(PeerId peer, const Interrupt& message);
  void on(PeerId peer, const Notify& message);
  void on(PeerId peer, const Note& message);
  void refuse(ConnectionId connection, const std::string& reason);
  void note_ready(PeerId peer);
  void note_finished(const LastGeneration& last_generation);
  bool let_leave(PeerId peer);
  void take_losses();
  void lose(const ServerSessions::Loss& loss);
  void tell_of_wait();
  Waiting news_for_spares() const;

  void begin();
  void gather();
  void pause();
  Time gathering_end() const;
  JobState next_job_state() const;
  void record();
  bool shares_cluster_state() const;
  void publish_cluster_state();
  bool awaits_voter() const;
  void release_leavers();
  void start_generation();
  void consider_growth();
  void regroup(const std::string& reason);
  void stop(int signal, bool delivered);
  void conclude();
  bool swap_out(const Ruling& ruling);
  void finish(const Finish& result);
  void close_entry();
  bool may_regroup() const;

  Context& context_;
  ServerSessions sessions_;
  Roster roster_;
  std::optional<Leadership> leadership_;
  SignalMerger signals_;
  Phase phase_ = Phase::gathering;
  bool has_begun_ = false;
  bool has_changed_ = false;  // since the last proposal
  bool has_status_ = false;   // that the nodes have not heard
  int refusals_ = 0;
  std::string held_by_;

  JobState job_state_;
  bool is_regrouping_ = false;
  bool had_pause_signal_ = false;
  bool is_pausing_ = false;  // no generation may follow
  StaleWorkers stale_workers_;
  // The node ranks whose workers have succeeded in the last generation, and how many it had.
  std::set<int> finished_;
  int last_node_count_ = 0;
  std::vector<Contact> electors_;   // the voter set that it has inherited
  std::set<PeerId> leavers_;        // that have not been released
  bool holds_all_leavers_ = false;  // until the generation has stopped

  Generation generation_;
  Ending ending_;
  bool has_certain_failure_ = false;
  bool has_killed_ = false;
  std::optional<std::string> regroup_reason_;

  Time join_deadline_;
  Time earliest_start_;  // of a new job, or else of one that is not full
  Time next_status_;
  Time held_until_;
  Time electors_awaited_until_;
  Time interrupted_at_;
  Time last_call_end_ = never;
  Time culprit_deadline_ = never;
  Time growth_at_ = never;
  Time saving_end_;
  Time farewell_end_ = never;
};

}  // namespace idistrun::membership
