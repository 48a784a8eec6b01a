// What happens to an agent's state machine, and what it asks to be done.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "rendezvous/protocol/messages.hpp"

namespace idistrun::membership {

// One connection. Never reused: the machine numbers its calls with even numbers, and its caller the rest with odd ones.
using ConnectionId = std::uint64_t;

struct Route {
  std::string address;  // of the other end
  int port = 0;
  std::string own_address;
  bool is_near = true;  // both ends are on one machine
};

struct StillSearching {
  std::string status;
};
struct Listening {  // on the job's port
  int port = 0;
  int endpoint = 0;  // its place in the list; unstated if that is not this machine's
};
struct Found {  // by the search
  ConnectionId connection;
  Route route;
};
struct Answered {
  ConnectionId connection;
  Route route;
};
struct Unanswered {
  ConnectionId connection;
  bool refused = false;      // nothing has the port, or a firewall says so
  std::string objection;     // set if it has another version or secret, or is another program
  bool is_mismatch = false;  // the former
};
struct Received {
  ConnectionId connection;
  Message message;
  Route route;
};
struct Closed {
  enum class Kind {
    broken,
    by_peer,  // in order
    reset,    // by a peer that left bytes unread, or by a firewall
    mismatch,
  };

  ConnectionId connection;
  std::string how;
  Kind kind = Kind::broken;
};
struct Exchanged {
  std::int64_t version = 0;
  std::optional<ClusterState> cluster_state;
  bool replaced = false;
  std::string own_addresses;  // at which to be called
  std::string error;          // if set, the rest says nothing
};
struct WorkerFailed {
  bool certain;
};
struct WorkersGone {
  Evidence evidence;
  bool lingers = false;  // as in Done
};
struct Tick {};

using Event = std::variant<StillSearching, Listening, Found, Answered, Unanswered, Received, Closed, Exchanged,
                           WorkerFailed, WorkersGone, Interrupt, Notify, Note, Tick>;

struct Search {};  // ends in Listening or Found
struct Dial {      // ends in Answered or Unanswered, unless hung up. The agent may call itself
  ConnectionId connection;
  Contact contact;
};
struct Send {
  ConnectionId connection;
  Message message;
};
struct HangUp {  // once what was sent has left
  ConnectionId connection;
};
struct Exchange {  // with the registry; ends in Exchanged
  std::int64_t version = 0;
  std::optional<ClusterState> proposal;
};
struct TakePort {};  // if it is free
struct LeavePortToRank0 {};
struct Retire {};  // after Exit, once no other node needs this one

struct Joined {
  std::string host;
  int workers;
};
struct Warn {
  Reason reason;
};
struct Launch {
  Start start;
  Route route;  // to the coordinator, with a port only if the store may be called at the one that this node found
};
struct StopWorkers {
  int signal;
  bool delivered;
};
struct SignalWorkers {
  int signal;
};
struct HoldWorkers {  // with SIGSTOP, until this comes again or they are killed
  bool is_held;
};
struct Setback {  // a fault after which the job goes on. Only its coordinator gets this
  Reason reason;
  std::string report;
  int code = 0;  // with which it would have ended the job
};
struct Exit {
  Finish result;
  bool was_told = false;  // by a coordinator on another node
};

using AgentAction = std::variant<Joined, Warn, Launch, StopWorkers, SignalWorkers, HoldWorkers, Note, Setback, Exit>;
using Action = std::variant<Search, Dial, Send, HangUp, Exchange, TakePort, LeavePortToRank0, Retire, AgentAction>;

}  // namespace idistrun::membership
