// The coordinator's sessions with its members: their connections, and which of them are lost.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "rendezvous/consensus/consensus.hpp"
#include "rendezvous/session/backlog.hpp"
#include "rendezvous/session/liveness.hpp"

namespace idistrun::membership {

// One session. Never reused, except by the member in the coordinator's own process.
using PeerId = std::uint64_t;
inline constexpr PeerId local_peer = 0;

class ServerSessions {
 public:
  struct Loss {
    PeerId peer;
    Disconnect how;
    Time vacated;  // when its workers are sure to be gone
  };

  ServerSessions(Context& context, const Consensus& consensus) : context_(context), consensus_(consensus) {}

  PeerId open(ConnectionId connection, const Hello& hello, const Route& route);
  void resume(ConnectionId connection, const Resume& message);
  std::optional<PeerId> peer_on(ConnectionId connection) const;
  std::optional<PeerId> peer_named(const NodeId& id) const;
  bool is_probe(ConnectionId connection) const { return probes_.contains(connection); }

  // `age` is for the answer to a ping.
  void hear(PeerId peer, const Message& message, Duration age);
  // Unless the member `may_resume`, the session ends with its connection.
  void on(const Closed& event, bool may_resume);
  void on(const Answered& event);
  void on(const Unanswered& event);
  void note_gone(const NodeId& id);
  void tick();
  Time deadline() const;

  void send(PeerId peer, const Message& message);
  void broadcast(const Message& message);
  void hurry() { hurry_end_ = std::min(hurry_end_, context_.now + hurried_timeout); }
  void dismiss(PeerId peer, Disconnect how, bool is_gone);
  void end(const Goodbye& goodbye);

  std::vector<Loss> take_losses() { return std::exchange(losses_, {}); }
  bool is_empty() const { return sessions_.empty(); }

 private:
  struct Session {
    Contact contact;  // at its peer port
    std::optional<ConnectionId> connection;
    std::optional<ConnectionId> probe;
    int attempt = 0;
    Backlog backlog;
    Time heard;
    Time gone_at = never;
    bool is_reported = false;
    Disconnect broke;
  };

  bool beats() const { return sessions_.size() > sessions_.count(local_peer); }
  void welcome(PeerId peer, ConnectionId connection);
  void probe(PeerId peer, Session& session);
  void check(PeerId peer, Session& session);

  Context& context_;
  const Consensus& consensus_;
  std::map<PeerId, Session> sessions_;
  std::unordered_map<ConnectionId, PeerId> connections_;
  std::unordered_map<ConnectionId, PeerId> probes_;
  std::unordered_map<NodeId, PeerId> names_;
  PeerId last_peer_ = local_peer;
  Time next_beat_;
  Time hurry_end_ = never;
  std::vector<Loss> losses_;
};

}  // namespace idistrun::membership
