#include "rendezvous/session/server_sessions.hpp"

#include <utility>

namespace idistrun::membership {
namespace {

// A node without a peer port cannot be asked whether it is alive. If its end closed the connection and it is, it
// notices within a beat, and calls again within this time.
constexpr Duration call_back_time{500};

std::optional<PeerId> look_up(const auto& peers, const auto& key) {
  const auto found = peers.find(key);
  return found == peers.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

std::optional<PeerId> ServerSessions::peer_on(ConnectionId connection) const {
  return look_up(connections_, connection);
}
std::optional<PeerId> ServerSessions::peer_named(const NodeId& id) const { return look_up(names_, id); }

PeerId ServerSessions::open(ConnectionId connection, const Hello& hello, const Route& route) {
  const PeerId peer = hello.id == context_.id() ? local_peer : ++last_peer_;
  sessions_[peer] = {.contact = {hello.id, hello.host, route.address, hello.peer_port}};
  names_[hello.id] = peer;
  welcome(peer, connection);
  return peer;
}

void ServerSessions::resume(ConnectionId connection, const Resume& message) {
  const auto peer = peer_named(message.id);
  if (!peer || *peer == local_peer) return context_.reply(connection, Dismissed{});
  Session& session = sessions_.at(*peer);
  if (message.attempt <= session.attempt) return context_.hang_up(connection);
  session.attempt = message.attempt;
  session.backlog.confirm(message.received);
  if (session.connection) {
    connections_.erase(*session.connection);
    context_.hang_up(*session.connection);
  }
  welcome(*peer, connection);
  for (const Message& each : session.backlog.unconfirmed()) context_.send(connection, each);
}

void ServerSessions::welcome(PeerId peer, ConnectionId connection) {
  Session& session = sessions_.at(peer);
  session.connection = connection;
  session.heard = context_.now;
  session.gone_at = never;
  connections_[connection] = peer;
  const Hello& own = context_.config.hello;
  context_.send(connection, Welcome{own.peer_port, own.id, own.host, consensus_.term(), session.backlog.received(),
                                    context_.stamp()});
}

void ServerSessions::hear(PeerId peer, const Message& message, Duration age) {
  Session& session = sessions_.at(peer);
  if (const auto* goodbye = std::get_if<Goodbye>(&message)) {
    return dismiss(peer, {goodbye->gone ? Disconnect::Kind::launcher_ended : Disconnect::Kind::gave_up}, goodbye->gone);
  }
  session.heard = context_.now;
  session.backlog.count(message);
  if (std::exchange(session.is_reported, false)) context_.warn(session.contact.host + " answers again");
  if (const auto* ping = std::get_if<Ping>(&message)) {
    session.backlog.confirm(ping->received);
    context_.send(*session.connection, Pong{context_.stamp(), ping->sent, session.backlog.received(), age});
  }
}

void ServerSessions::on(const Closed& event, bool may_resume) {
  const PeerId peer = connections_.extract(event.connection).mapped();
  Session& session = sessions_.at(peer);
  session.connection.reset();
  session.broke = {Disconnect::Kind::broken, event.how};
  if (!may_resume || context_.is_gone(session.contact.id)) return dismiss(peer, session.broke, true);
  const bool is_orderly = event.kind == Closed::Kind::by_peer;
  if (session.contact.port == 0 && (is_orderly || event.kind == Closed::Kind::reset)) {
    session.gone_at = context_.now + context_.timing.beat() + call_back_time;
  }
  if (session.contact.port != 0 && context_.is_elastic() && is_orderly) context_.suspects.push_back(session.contact);
  probe(peer, session);
}

void ServerSessions::note_gone(const NodeId& id) {
  const auto peer = peer_named(id);
  if (!peer) return;
  Session& session = sessions_.at(*peer);
  if (!session.connection) return dismiss(*peer, session.broke, true);
  // Its last words may still be on the session's connection.
  session.gone_at = context_.now + context_.timing.beat();
}

// A refusal may be a firewall's. That is no harm to a job that ends when it loses a node.
void ServerSessions::probe(PeerId peer, Session& session) {
  if (session.contact.port == 0 || session.probe || context_.is_elastic()) return;
  session.probe = context_.call(session.contact);
  probes_[*session.probe] = peer;
}

void ServerSessions::on(const Answered& event) {
  context_.hang_up(event.connection);
  on(Unanswered{event.connection});
}

void ServerSessions::on(const Unanswered& event) {
  const PeerId peer = probes_.extract(event.connection).mapped();
  Session& session = sessions_.at(peer);
  session.probe.reset();
  if (event.refused) dismiss(peer, session.broke, true);
}

void ServerSessions::tick() {
  if (!beats() || context_.now < next_beat_) return;
  next_beat_ = context_.now + context_.timing.beat();
  for (auto next = sessions_.upper_bound(local_peer); next != sessions_.end();) {
    auto& [peer, session] = *next++;
    check(peer, session);
  }
}

void ServerSessions::check(PeerId peer, Session& session) {
  const Time now = context_.now;
  if (now >= session.gone_at) return dismiss(peer, session.broke, true);
  next_beat_ = std::min(next_beat_, session.gone_at);
  const auto silence = now - std::max(session.heard, context_.woke);
  if (now >= context_.lease_end(session.heard) || (now >= hurry_end_ && silence >= hurried_timeout)) {
    return dismiss(peer, lost_to_silence(context_.since(session.heard), context_.timing), false);
  }
  if (!session.connection || silence >= context_.timing.doubt()) probe(peer, session);
  if (silence >= silence_reported_after && !std::exchange(session.is_reported, true)) {
    context_.warn(silence_warning(session.contact.host));
  }
}

Time ServerSessions::deadline() const { return beats() ? next_beat_ : never; }

void ServerSessions::send(PeerId peer, const Message& message) {
  const auto found = sessions_.find(peer);
  if (found == sessions_.end()) return;  // its loss is yet to be taken
  Session& session = found->second;
  if (peer != local_peer && !session.backlog.keep(message)) return;
  if (session.connection) context_.send(*session.connection, message);
}

void ServerSessions::broadcast(const Message& message) {
  for (const auto& [peer, _] : sessions_) send(peer, message);
}

void ServerSessions::dismiss(PeerId peer, Disconnect how, bool is_gone) {
  const Session session = std::move(sessions_.extract(peer).mapped());
  names_.erase(session.contact.id);
  if (session.connection) {
    connections_.erase(*session.connection);
    context_.reply(*session.connection, Dismissed{});
  }
  if (session.probe) {
    probes_.erase(*session.probe);
    context_.hang_up(*session.probe);
  }
  losses_.push_back({peer, std::move(how), is_gone ? context_.now : session.heard + context_.timing.vacated()});
}

void ServerSessions::end(const Goodbye& goodbye) {
  for (const auto& [connection, _] : std::exchange(connections_, {})) context_.reply(connection, goodbye);
  for (const auto& [connection, _] : std::exchange(probes_, {})) context_.hang_up(connection);
  sessions_.clear();
}

}  // namespace idistrun::membership
