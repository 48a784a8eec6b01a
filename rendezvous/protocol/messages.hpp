// What agents say to each other. No message grows with the number of like nodes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "rendezvous/protocol/basics.hpp"
#include "rendezvous/protocol/evidence.hpp"
#include "rendezvous/protocol/notes.hpp"
#include "rendezvous/protocol/reason.hpp"
#include "rendezvous/protocol/restart_policy.hpp"

namespace idistrun::membership {

// The last generation that a node took part in.
struct LastGeneration {
  int generation = unstated;
  int node_rank = unstated;
  int node_count = 0;
};

struct Hello {
  NodeId id;
  Bounds bounds;
  Duration node_timeout{};
  std::string run_id;  // empty if the user gave none
  std::string role;
  std::string program;
  std::string host;
  int workers = 1;
  int node_rank = unstated;
  bool insists = true;  // if not, node_rank is a wish that yields to an earlier claim
  int scheduler_order = unstated;
  std::string advertised_address;
  int peer_port = 0;  // a port of its own, if it has one
  bool can_run = true;

  // Of a node that has lost an earlier coordinator.
  NodeId job;
  int term = 0;
  LastGeneration last_generation;
  bool is_leaving = false;
  bool is_working = false;  // Done follows
  bool had_pause_signal = false;
  bool wants_pause = false;        // no worker has been able to answer that signal
  bool has_finished = false;       // as in its last Done
  int twin_generation = unstated;  // its last in a job that has merged into this one
};

// Takes up a session on a new connection.
struct Resume {
  NodeId id;
  int attempt = 0;
  std::int64_t received = 0;
};

// Answers Hello and Resume.
struct Welcome {
  int peer_port = 0;
  NodeId id;
  std::string host;
  int term = 0;
  std::int64_t received = 0;
  ClockReading sent{};
};

// The coordinator does not know the session, or not any more.
struct Dismissed {};

// The sender ends the session. It is `gone` if it has no workers and will never be back.
struct Goodbye {
  bool gone = true;
  NodeId job;
  int succeeded = unstated;  // the generation with which that job has, for nodes that may have missed the verdict
};

// Each end's only message on a connection that then stays idle, until its Goodbye.
struct Watch {
  Contact from;
  NodeId to;
};

struct Ping {
  ClockReading sent{};
  ClockReading echo{};  // of the coordinator's last stamp
  std::int64_t received = 0;
};

struct Pong {
  ClockReading sent{};
  ClockReading echo{};
  std::int64_t received = 0;
  Duration age{};  // since the coordinator's right to decide was last confirmed
};

// A worker failed. It is not `certain` to be the cause if all that it shows is a broken connection.
struct Failed {
  int generation = 0;
  bool certain = true;
};

// Every process of the generation is gone from the sender's node.
struct Done {
  int generation = 0;
  Evidence evidence;
  bool lingers = false;  // but for what its successful workers left running. Another Done follows when that is gone
  bool has_finished = false;  // all its workers succeeded without being told to stop; said in elastic jobs only
};

// A request from outside to end the job. SIGKILL means "without the grace time".
struct Interrupt {
  int signal = 0;
  bool delivered = false;  // the scheduler has signalled every worker itself
  bool time_limit = false;
  bool leaves = false;  // ends only the sender's part, if the job can spare it
};

// A signal for every worker, after which the job goes on.
struct Notify {
  int signal = 0;
  bool delivered = false;  // the scheduler has signalled every worker itself
};

struct Waiting {
  enum class For { first_generation, next_generation, vacancy };

  JoinStatus status;
  For what = For::first_generation;
  Duration left{};  // for the next generation
};

// A node's part of a generation.
struct NodeAssignment {
  std::string host;
  int node_rank = 0;
  int first_rank = 0;
  int workers = 0;
};

// Consecutive nodes with as many workers each.
struct Run {
  int nodes = 1;
  int workers = 1;
};

struct Start {
  int generation = 0;
  int restarts = 0;
  int max_restarts = 0;
  int node_count = 1;
  int world_size = 1;
  int role_first_rank = 0;
  int role_size = 1;
  std::vector<Run> layout;
  NodeAssignment place;
  NodeAssignment coordinator;  // with an unstated node rank if it is a spare
  bool serves_store = true;    // otherwise rank 0 does, at `store_port`
  int store_port = 0;
  int store_node = 0;                 // node 0, or the coordinator if that shares its machine
  std::string coordinator_address;    // where other machines reached it; empty if all nodes share one machine
  std::string seen_address;           // of this node, by the coordinator
  std::string reached_address;        // where this node's call arrived
  Reason reason;                      // why the last generation ended
  bool is_regrouping = false;         // which cost no restart
  bool repeats_pause_signal = false;  // earlier workers have had it, and these are owed it
};

struct Stop {
  int generation = 0;
  int signal = 0;
  bool delivered = false;
  bool is_last = false;  // no generation may follow, whoever coordinates
};

// The job goes on without a node that asked to leave.
struct Released {};

// The last word to a node: the job's result, or the reason why the node may not join.
struct Finish {
  enum class Kind {
    stated,   // `text` is all of it: the diagnosis, or an error of the launcher
    refused,  // for the reason in `text`
    // With these `text` is what the node was waiting for, if anything.
    timed_out,
    too_few_nodes,
    interrupted,
    paused,
    left,  // this node has, on request
  };
  // When a job that had no running workers was interrupted or paused.
  enum class Stage { before_start, restarting, regrouping, without_coordinator };

  int code = 0;
  Kind kind = Kind::stated;
  Reason reason;  // after a pause, why the last generation had ended
  Stage stage = Stage::before_start;
  std::string text;
  std::optional<ErrorRecord> record;  // the culprit's
  bool node_only = false;             // the job may go on elsewhere
};

inline Reason root_cause(const Finish& finish) {
  return finish.kind == Finish::Kind::paused ? Reason{Reason::Kind::paused} : finish.reason;
}

struct SampledNode {
  Contact contact;
  int node_rank = 0;
  bool has_finished = false;

  bool operator==(const SampledNode&) const = default;
};

// What a coordinator's successor has to know.
struct JobState {
  int generation = unstated;               // the last that may have started
  int node_count = 0;                      // of that one; 0 once its workers are known to be gone
  std::vector<SampledNode> sampled_nodes;  // some of its nodes, whose end can show that sooner than their leases
  int other_nodes = 0;                     // than the coordinator, as far as there are places for them
  int restarts = 0;
  int regroupings = 0;
  int max_restarts = 0;
  bool serves_store = true;
  bool is_over = false;
  Reason reason;
  bool has_succeeded = false;
  FailureStreak failures;

  bool operator==(const JobState&) const = default;
};

// The job's whole replicated state. A later term, or else a later index, replaces an earlier one.
struct ClusterState {
  NodeId job;  // its founder; with a voter set, after the time of day at which it began
  int term = 0;
  int index = 0;
  Contact leader;  // the coordinator
  JobState job_state;
  std::vector<Contact> voters;
  std::vector<Contact> old_voters;  // while the voter set changes, a decision needs a majority of both
};

struct Acknowledge {
  int index = 0;
};

// Asks for a vote, or for the way to the coordinator. A pre-vote changes nothing.
struct VoteRequest {
  NodeId job;
  NodeId candidate;
  int term = 0;
  int state_term = 0;
  int state_index = 0;
  bool is_pre_vote = true;
};

struct VoteResponse {
  NodeId voter;
  int term = 0;  // the highest that it knows
  bool granted = false;
  Duration quiet{};  // since it last heard any coordinator
};

struct Redirect {
  Contact coordinator;
};

// Sent to the job's endpoints, where a node may be gathering the same job again, and sent back by those who know
// better.
struct Invite {
  static constexpr int started = -1;
  static constexpr int lowest = 1 << 16;

  Contact coordinator;       // without an id if the job has started and is between coordinators
  int precedence = started;  // the lower stays coordinator
  Hello terms;
};

// `job` has met an older twin. Its nodes are to stop their workers, forget it, and join the twin.
struct Merge {
  NodeId job;
  Contact coordinator;
};

using Message = std::variant<Hello, Resume, Welcome, Dismissed, Goodbye, Watch, Ping, Pong, Note, VoteRequest,
                             VoteResponse, Redirect, Invite, Merge, Failed, Done, Interrupt, Notify, Acknowledge,
                             Waiting, ClusterState, Start, Stop, Released, Finish>;

// These arrive once and in order, however often a session's connection breaks.
inline bool is_counted(const Message& message) { return message.index() >= Message(Failed{}).index(); }

}  // namespace idistrun::membership
