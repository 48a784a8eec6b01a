#include "rendezvous/membership/death_watch.hpp"

#include <algorithm>
#include <utility>

namespace idistrun::membership {
namespace {

// The port of a process that is dying can outlive its other sockets for a moment.
constexpr Duration probe_gap{100};

}  // namespace

void DeathWatch::watch(const Contact& contact) {
  if (!context_.can_call(contact) || contact.id == context_.id() || context_.is_gone(contact.id)) return;
  Watched& watched = watched_[contact.id];
  if (watched.connection || context_.now < watched.next_call) return;
  watched = {context_.call(contact), context_.now + context_.timing.doubt()};
  connections_[*watched.connection] = {contact};
}

void DeathWatch::accept(ConnectionId connection, const Watch& request, const Route& route) {
  if (request.to != context_.id()) return context_.hang_up(connection);
  Connection& accepted = connections_[connection] = {request.from, Use::watching};
  accepted.peer.address = route.address;
  context_.send(connection, Watch{context_.own_contact(), request.from.id});
}

DeathWatch::Connection DeathWatch::drop(ConnectionId connection) {
  Connection dropped = std::move(connections_.extract(connection).mapped());
  const auto watched = watched_.find(dropped.peer.id);
  if (watched != watched_.end() && watched->second.connection == connection) watched->second.connection.reset();
  context_.hang_up(connection);
  return dropped;
}

void DeathWatch::on(const Answered& event) {
  Connection& connection = connections_.at(event.connection);
  if (connection.use == Use::probing) {
    suspects_.erase(drop(event.connection).peer.id);
    return;
  }
  connection.use = Use::offered;
  connection.peer.address = event.route.address;
  context_.send(event.connection, Watch{context_.own_contact(), connection.peer.id});
}

void DeathWatch::on(const Unanswered& event) {
  const auto [peer, use] = drop(event.connection);
  if (use != Use::probing) return;
  if (event.refused) context_.note_gone(peer.id);
  Suspect& suspect = suspects_.at(peer.id);
  suspect.next_probe = context_.now + probe_gap;
  if (event.refused || context_.now >= suspect.until) suspects_.erase(peer.id);
}

void DeathWatch::on(const Closed& event) {
  const auto [peer, use] = drop(event.connection);
  if (use == Use::watching && event.kind == Closed::Kind::by_peer) context_.suspects.push_back(peer);
}

void DeathWatch::on(const Received& event) {
  if (std::holds_alternative<Watch>(event.message)) connections_.at(event.connection).use = Use::watching;
  const auto* goodbye = std::get_if<Goodbye>(&event.message);
  if (!goodbye) return;
  context_.note_gone(drop(event.connection).peer.id);
  consensus_.note_success(goodbye->job, goodbye->succeeded);
}

void DeathWatch::tick() {
  const Time now = context_.now;
  for (const Contact& contact : std::exchange(context_.suspects, {})) {
    if (!context_.is_gone(contact.id)) suspects_.try_emplace(contact.id, Suspect{contact, now + 2 * call_timeout, now});
  }
  for (auto& [_, suspect] : suspects_) {
    if (now < suspect.next_probe) continue;
    suspect.next_probe = never;
    connections_[context_.call(suspect.contact)] = {suspect.contact, Use::probing};
  }
  std::erase_if(watched_, [&](const auto& each) { return !each.second.connection && now >= each.second.next_call; });
}

Time DeathWatch::deadline() const {
  Time earliest = never;
  for (const auto& [_, suspect] : suspects_) earliest = std::min(earliest, suspect.next_probe);
  return earliest;
}

void DeathWatch::end(const Goodbye& goodbye) {
  for (const auto& [id, connection] : std::exchange(connections_, {})) {
    if (connection.use == Use::offered || connection.use == Use::watching) context_.send(id, goodbye);
    context_.hang_up(id);
  }
}

}  // namespace idistrun::membership
