// The job's one decision maker, as a pure state machine: events and the time go in, actions come out.
//
//   gathering -> running -> stopping -> finished
//                   ^-----------'
//
// A generation starts only when every node has reported the last one gone, and messages about any other generation
// than the current one are ignored. The caller performs actions in order, and sends Tick at deadline().
#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "rendezvous/membership/judge.hpp"
#include "rendezvous/membership/liveness.hpp"
#include "rendezvous/membership/messages.hpp"
#include "rendezvous/membership/roster.hpp"
#include "rendezvous/membership/signal_merger.hpp"

namespace idistrun::membership {

// How long the victims of a failure may be all that is known, before the others are stopped anyway.
inline constexpr std::chrono::seconds culprit_wait{5};

class Coordinator {
 public:
  struct Config {
    int max_restarts = 0;
    bool serves_store = true;
    Time join_deadline;
    Duration last_call{};  // the wait for more nodes once the smallest allowed number has joined
    Duration node_timeout{};
    Judge judge;
  };

  struct Received {
    PeerId peer;
    ToCoordinator message;
    Route route;
  };
  struct Disconnected {
    PeerId peer;
    std::string how;
  };
  struct Tick {};
  using Event = std::variant<Received, Disconnected, Tick>;

  struct Send {
    PeerId peer;
    ToMember message;
  };
  struct Disconnect {  // once what was sent has left
    PeerId peer;
  };
  struct OpenStore {  // an empty one, in place of the last
    std::vector<std::string> node_addresses;
  };
  struct ReleasePort {
    bool to_rank_0;  // so other launchers must still keep off it
  };
  struct NoteJoin {
    std::string host;
    int workers;
  };
  using Action = std::variant<Send, Disconnect, OpenStore, ReleasePort, NoteJoin, Warn>;

  explicit Coordinator(Config config);

  // The first event must be the local peer's Hello.
  std::vector<Action> step(const Event& event, Time now);
  std::optional<Time> deadline() const;

 private:
  enum class Phase { gathering, running, stopping, finished };
  struct Peer {
    long silent_beats = 0;
    Start start;
    std::optional<std::string> evidence;  // set once it is done with this generation
    std::optional<int> failure_order;
  };

  void on(const Received& event);
  void on(const Disconnected& event);
  void on(const Tick& event);
  void on(PeerId peer, const Failed& message);
  void on(PeerId peer, const Done& message);
  void on(PeerId peer, const Interrupt& message);
  void on(PeerId peer, const Notify& message);
  void on(PeerId peer, const Note& message);
  void on(PeerId /*peer*/, const Heartbeat& /*message*/) {}
  void on(PeerId peer, const Hello& message);

  void admit(PeerId peer, const Hello& hello, const Route& route);
  void refuse(PeerId peer, const std::string& reason);
  void count_nodes();
  void beat();
  void lose(PeerId peer, const std::string& how);
  void start_first_generation();
  void start_generation(const std::string& reason);
  void stop(int signal, bool delivered);
  void conclude_if_all_done();
  void finish(const Finish& result);
  void broadcast(const ToMember& message);
  const std::string& host(PeerId peer) const { return roster_->nodes().at(peer).hello.host; }

  Config config_;
  Liveness liveness_;
  SignalMerger signals_;
  Phase phase_ = Phase::gathering;
  std::optional<Roster> roster_;
  std::map<PeerId, Peer> peers_;  // the connected ones
  bool roster_changed_ = false;
  int refusals_ = 0;

  int generation_ = 0;
  int busy_nodes_ = 0;
  int failures_ = 0;
  std::multimap<int, std::string> departed_evidence_;  // of nodes that were done before they left, by failure order
  Ending ending_;

  Time now_;
  Time next_beat_;
  Time interrupted_at_;
  std::optional<Time> last_call_end_;
  std::optional<Time> culprit_deadline_;
  std::vector<Action> actions_;
};

}  // namespace idistrun::membership
