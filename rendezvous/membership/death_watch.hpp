// Finds out which agents of an elastic job are gone for good, without waiting for their leases.
//
// A refused call proves nothing, since a firewall refuses too. But a firewall resets a connection, whereas the kernel
// of an agent that has died closes it in order, provided that no bytes lie unread. So each node keeps an idle
// connection to the coordinator and to each voter, on which both ends watch the other. An agent is
// gone once it has said goodbye, or once such a connection was closed in order and its port then refuses: a proxy may
// close a connection too.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "rendezvous/consensus/consensus.hpp"

namespace idistrun::membership {

class DeathWatch {
 public:
  DeathWatch(Context& context, Consensus& consensus) : context_(context), consensus_(consensus) {}

  // Owed again and again while `contact` matters, which replaces a connection that has broken. A connection that holds
  // is kept.
  void watch(const Contact& contact) {
    if (!context_.can_call(contact) || contact.id == context_.id() || context_.is_gone(contact.id)) return;
    Watched& watched = watched_[contact.id];
    if (watched.connection || context_.now < watched.next_call) return;
    watched = {context_.call(contact), context_.now + context_.timing.doubt()};
    connections_[*watched.connection] = {contact};
  }

  void accept(ConnectionId connection, const Watch& request, const Route& route) {
    if (request.to != context_.id()) return context_.hang_up(connection);
    Connection& accepted = connections_[connection] = {request.from, Use::watching};
    accepted.peer.address = route.address;
    context_.send(connection, Watch{context_.own_contact(), request.from.id});
  }

  bool owns(ConnectionId connection) const { return connections_.contains(connection); }

  void on(const Answered& event) {
    Connection& connection = connections_.at(event.connection);
    if (connection.use == Use::probing) {
      suspects_.erase(drop(event.connection).peer.id);
      return;
    }
    connection.use = Use::offered;
    connection.peer.address = event.route.address;
    context_.send(event.connection, Watch{context_.own_contact(), connection.peer.id});
  }

  void on(const Unanswered& event) {
    const auto [peer, use] = drop(event.connection);
    if (use != Use::probing) return;
    if (event.refused) context_.note_gone(peer.id);
    Suspect& suspect = suspects_.at(peer.id);
    suspect.next_probe = context_.now + probe_gap;
    if (event.refused || context_.now >= suspect.until) suspects_.erase(peer.id);
  }

  void on(const Closed& event) {
    const auto [peer, use] = drop(event.connection);
    if (use == Use::watching && event.kind == Closed::Kind::by_peer) context_.suspects.push_back(peer);
  }

  void on(const Received& event) {
    if (std::holds_alternative<Watch>(event.message)) connections_.at(event.connection).use = Use::watching;
    const auto* goodbye = std::get_if<Goodbye>(&event.message);
    if (!goodbye) return;
    context_.note_gone(drop(event.connection).peer.id);
    consensus_.note_success(goodbye->job, goodbye->succeeded);
  }

  void tick() {
    const Time now = context_.now;
    for (const Contact& contact : std::exchange(context_.suspects, {})) {
      if (!context_.is_gone(contact.id))
        suspects_.try_emplace(contact.id, Suspect{contact, now + 2 * call_timeout, now});
    }
    for (auto& [_, suspect] : suspects_) {
      if (now < suspect.next_probe) continue;
      suspect.next_probe = never;
      connections_[context_.call(suspect.contact)] = {suspect.contact, Use::probing};
    }
    std::erase_if(watched_, [&](const auto& each) { return !each.second.connection && now >= each.second.next_call; });
  }

  Time deadline() const {
    Time earliest = never;
    for (const auto& [_, suspect] : suspects_) earliest = std::min(earliest, suspect.next_probe);
    return earliest;
  }

  void end(const Goodbye& goodbye) {
    for (const auto& [id, connection] : std::exchange(connections_, {})) {
      if (connection.use == Use::offered || connection.use == Use::watching) context_.send(id, goodbye);
      context_.hang_up(id);
    }
  }

 private:
  // The port of a process that is dying can outlive its other sockets for a moment.
  static constexpr Duration probe_gap{100};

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

  Connection drop(ConnectionId connection) {
    Connection dropped = std::move(connections_.extract(connection).mapped());
    const auto watched = watched_.find(dropped.peer.id);
    if (watched != watched_.end() && watched->second.connection == connection) watched->second.connection.reset();
    context_.hang_up(connection);
    return dropped;
  }

  Context& context_;
  Consensus& consensus_;
  std::map<ConnectionId, Connection> connections_;
  std::map<NodeId, Watched> watched_;  // those that this agent calls
  std::map<NodeId, Suspect> suspects_;
};

}  // namespace idistrun::membership
