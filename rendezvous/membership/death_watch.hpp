// Finds out which agents of an elastic job are gone for good, without waiting for their leases.
//
// A refused call proves nothing, since a firewall refuses too. But a firewall resets a connection, whereas the kernel
// of an agent that has died closes it in order, provided that no bytes lie unread. So each node keeps an idle
// connection to the coordinator and to each voter, on which both ends watch the other. An agent is
// gone once it has said goodbye, or once such a connection was closed in order and its port then refuses: a proxy may
// close a connection too.
#pragma once

#include <map>
#include <optional>

#include "rendezvous/consensus/consensus.hpp"

namespace idistrun::membership {

class DeathWatch {
 public:
  DeathWatch(Context& context, Consensus& consensus) : context_(context), consensus_(consensus) {}

  // Owed again and again while `contact` matters, which replaces a connection that has broken. A connection that holds
  // is kept.
  void watch(const Contact& contact);
  void accept(ConnectionId connection, const Watch& request, const Route& route);

  bool owns(ConnectionId connection) const { return connections_.contains(connection); }
  void on(const Answered& event);
  void on(const Unanswered& event);
  void on(const Closed& event);
  void on(const Received& event);
  void tick();
  Time deadline() const;
  void end(const Goodbye& goodbye);

 private:
  enum class Use { calling, offered, watching, probing };
  struct Connection {
    Contact peer;
    Use use = Use::calling;
  };
  struct Watched {
    std::optional<ConnectionId> connection;
    Time next_call;
  };
  struct Suspect {
    Contact contact;
    Time until;
    Time next_probe;  // never while one is under way
  };

  Connection drop(ConnectionId connection);

  Context& context_;
  Consensus& consensus_;
  std::map<ConnectionId, Connection> connections_;
  std::map<NodeId, Watched> watched_;  // those that this agent calls
  std::map<NodeId, Suspect> suspects_;
};

}  // namespace idistrun::membership
