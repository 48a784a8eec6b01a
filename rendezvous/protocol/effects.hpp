// What happens to an agent's state machine, and what it asks to be done.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "rendezvous/protocol/messages.hpp"

namespace idistrun::membership {

// One connection. Never reused: the machine numbers its calls with even numbers, and its caller the rest with odd ones.
using LineId = std::uint64_t;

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
  LineId line;
  Route route;
};
struct Answered {
  LineId line;
  Route route;
};
struct Unanswered {
  LineId line;
  bool refused = false;      // nothing has the port, or a firewall says so
  std::string objection;     // set if it has another version or secret, or is another program
  bool is_mismatch = false;  // the former
};
struct Received {
  LineId line;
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

  LineId line;
  std::string how;
  Kind kind = Kind::broken;
};
struct Exchanged {
  std::int64_t version = 0;
  std::optional<Charter> charter;
  bool replaced = false;
  std::string own_addresses;  // at which to be called
  std::string error;          // if set, the rest says nothing
};
struct WorkerFailed {
  bool certain;
};
struct WorkersGone {
  std::string evidence;
  bool lingers = false;  // as in Done
};
struct Tick {};

using Event = std::variant<StillSearching, Listening, Found, Answered, Unanswered, Received, Closed, Exchanged,
                           WorkerFailed, WorkersGone, Interrupt, Notify, Note, Tick>;

struct Search {};  // ends in Listening or Found
struct Call {      // ends in Answered or Unanswered, unless hung up. The agent may call itself
  LineId line;
  Contact contact;
};
struct Send {
  LineId line;
  Message message;
};
struct HangUp {  // once what was sent has left
  LineId line;
};
struct Exchange {  // with the registry; ends in Exchanged
  std::int64_t version = 0;
  std::optional<Charter> proposal;
};
struct TakePort {};  // if it is free
struct LeavePortToRank0 {};
struct Retire {};  // after Exit, once no other node needs this one

struct Joined {
  std::string host;
  int workers;
};
struct Warn {
  std::string text;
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
struct Exit {
  Finish result;
};

using Duty = std::variant<Joined, Warn, Launch, StopWorkers, SignalWorkers, HoldWorkers, Note, Exit>;
using Action = std::variant<Search, Call, Send, HangUp, Exchange, TakePort, LeavePortToRank0, Retire, Duty>;

}  // namespace idistrun::membership
