// The job's one decision maker.
//
//   gathering -> recording -> running -> stopping -> finished
//       ^-----------------------------------'
//
// A generation starts only when every node has reported the last one gone or has been out of touch for long enough,
// and, in an elastic job, when its number is on record for a successor. Messages about other generations are ignored.
// coordinator.cpp deals with nodes and what they say, coordinator_generations.cpp with what follows from that, and
// coordinator_policy.cpp with restarts and spares.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>

#include "rendezvous/consensus/consensus.hpp"
#include "rendezvous/membership/gathering.hpp"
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
  // Without a victory it founds a job.
  Coordinator(Context& context, Consensus& consensus, const std::optional<ElectionResult>& victory);

  void admit(ConnectionId connection, const Hello& hello, const Route& route);
  void resume(ConnectionId connection, const Resume& message) { sessions_.resume(connection, message); }
  void hold_back(const std::string& host) { gathering_.hold_back(host); }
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
  std::optional<Disconnect> lapse() const;
  // Why it is a node of another job.
  std::optional<std::string> contradiction(const Hello& hello) const { return roster_.contradiction(hello); }

 private:
  enum class Phase { gathering, recording, running, stopping, finished };

  // What is known of the end of the generation under way.
  struct Teardown {
    Ending ending;
    std::optional<Reason> regroup_reason;
    bool has_certain_failure = false;
    bool has_killed = false;
    bool holds_all_leavers = false;  // until the generation has stopped
    Time interrupted_at;
    Time began = never;  // with the first failure or stop
    Time culprit_deadline = never;
  };
  // The node ranks whose workers have succeeded in the last generation, and how many it had.
  struct FinishedNodes {
    std::set<int> node_ranks;
    int node_count = 0;
  };
  struct Pause {
    bool was_signalled = false;
    bool is_final = false;  // no generation may follow
    Time saving_end;
  };

  void hear(PeerId peer, const Message& message);
  void on(PeerId peer, const Failed& message);
  void on(PeerId peer, const Done& message);
  void on(PeerId peer, const Interrupt& message);
  void on(PeerId peer, const Notify& message);
  void on(PeerId peer, const Note& message);
  void refuse(ConnectionId connection, const std::string& reason);
  void note_change();
  void note_ready(PeerId peer);
  void note_finished(const LastGeneration& last_generation);
  bool let_leave(PeerId peer);
  void take_losses();
  void lose(const ServerSessions::Loss& loss);
  void tell_of_wait();

  void begin();
  void gather();
  void pause();
  JobState next_job_state() const;
  void record();
  bool shares_cluster_state() const;
  void publish_cluster_state();
  void release_leavers();
  void start_generation();
  void consider_growth();
  void regroup(const Reason& reason);
  void stop(int signal, bool delivered);
  void conclude();
  // Adds to the verdict why not.
  bool grant_restart(Ruling& ruling);
  void call_off_restart(const Reason& reason);
  bool has_spare_for(PeerId peer) const;
  bool swap_out(const Ruling& ruling);
  void swap_straggler(Reason reason);
  void finish(const Finish& result);
  void close_entry();
  bool may_regroup() const;

  Context& context_;
  Consensus& consensus_;
  std::unique_ptr<Leadership> leadership_;
  ServerSessions sessions_;
  Roster roster_;
  std::set<PeerId> leavers_;  // that have not been released
  SignalMerger signals_;
  int refusals_ = 0;

  Phase phase_ = Phase::gathering;
  JobState job_state_;
  bool has_begun_ = false;
  bool has_changed_ = false;  // since the last proposal
  bool is_regrouping_ = false;
  Pause pause_;

  Gathering gathering_;
  StaleWorkers stale_workers_;
  Generation generation_;
  Time growth_at_ = never;
  Time started_at_;
  int told_of_no_spare_in_ = unstated;  // a generation
  std::optional<Time> restart_at_;      // while it backs off
  Teardown teardown_;
  FinishedNodes finished_;
  Time farewell_end_ = never;
};

}  // namespace idistrun::membership
