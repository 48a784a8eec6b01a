#include "rendezvous/session/server_sessions.hpp"

#include <utility>

namespace idistrun::membership {
namespace {

// A node without a door cannot be asked whether it is alive. If its end closed the line and it is, it notices within a
// beat, and calls again within this time.
constexpr Duration call_back_time{500};

std::optional<PeerId> look_up(const auto& peers, const auto& key) {
  const auto found = peers.find(key);
  return found == peers.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

std::optional<PeerId> Attendance::peer_on(LineId line) const { return look_up(lines_, line); }
std::optional<PeerId> Attendance::peer_named(const NodeId& id) const { return look_up(names_, id); }

PeerId Attendance::open(LineId line, const Hello& hello, const Route& route) {
  const PeerId peer = hello.id == context_.id() ? local_peer : ++last_peer_;
  sessions_[peer] = {.door = {hello.id, hello.host, route.address, hello.door}};
  names_[hello.id] = peer;
  welcome(peer, line);
  return peer;
}

void Attendance::resume(LineId line, const Resume& message) {
  const auto peer = peer_named(message.id);
  if (!peer || *peer == local_peer) return context_.reply(line, Dismissed{});
  Session& session = sessions_.at(*peer);
  if (message.attempt <= session.attempt) return context_.hang_up(line);
  session.attempt = message.attempt;
  session.backlog.confirm(message.received);
  if (session.line) {
    lines_.erase(*session.line);
    context_.hang_up(*session.line);
  }
  welcome(*peer, line);
  for (const Message& each : session.backlog.unconfirmed()) context_.send(line, each);
}

void Attendance::welcome(PeerId peer, LineId line) {
  Session& session = sessions_.at(peer);
  session.line = line;
  session.heard = context_.now;
  session.gone_at = never;
  lines_[line] = peer;
  const Hello& own = context_.config.hello;
  context_.send(line,
                Welcome{own.door, own.id, own.host, context_.epoch, session.backlog.received(), context_.stamp()});
}

void Attendance::hear(PeerId peer, const Message& message, Duration age) {
  Session& session = sessions_.at(peer);
  if (const auto* goodbye = std::get_if<Goodbye>(&message)) {
    return dismiss(peer, goodbye->gone ? "its launcher has ended" : "it had given the coordinator up", goodbye->gone);
  }
  session.heard = context_.now;
  session.backlog.count(message);
  if (std::exchange(session.is_reported, false)) context_.warn(session.door.host + " answers again");
  if (const auto* ping = std::get_if<Ping>(&message)) {
    session.backlog.confirm(ping->received);
    context_.send(*session.line, Pong{context_.stamp(), ping->sent, session.backlog.received(), age});
  }
}

void Attendance::on(const Closed& event, bool patient) {
  const PeerId peer = lines_.extract(event.line).mapped();
  Session& session = sessions_.at(peer);
  session.line.reset();
  session.broke = event.how;
  if (!patient || context_.is_gone(session.door.id)) return dismiss(peer, event.how, true);
  const bool is_orderly = event.kind == Closed::Kind::by_peer;
  if (session.door.port == 0 && (is_orderly || event.kind == Closed::Kind::reset)) {
    session.gone_at = context_.now + context_.timing.beat() + call_back_time;
  }
  if (session.door.port != 0 && context_.is_elastic() && is_orderly) context_.suspects.push_back(session.door);
  probe(peer, session);
}

void Attendance::note_gone(const NodeId& id) {
  const auto peer = peer_named(id);
  if (!peer) return;
  Session& session = sessions_.at(*peer);
  if (!session.line) return dismiss(*peer, std::string(session.broke), true);
  // Its last words may still be on the session's line.
  session.gone_at = context_.now + context_.timing.beat();
}

// A refusal may be a firewall's. That is no harm to a job that ends when it loses a node.
void Attendance::probe(PeerId peer, Session& session) {
  if (session.door.port == 0 || session.probe || context_.is_elastic()) return;
  session.probe = context_.call(session.door);
  probes_[*session.probe] = peer;
}

void Attendance::on(const Answered& event) {
  context_.hang_up(event.line);
  on(Unanswered{event.line});
}

void Attendance::on(const Unanswered& event) {
  const PeerId peer = probes_.extract(event.line).mapped();
  Session& session = sessions_.at(peer);
  session.probe.reset();
  if (event.refused) dismiss(peer, std::string(session.broke), true);
}

void Attendance::tick() {
  if (!beats() || context_.now < next_beat_) return;
  next_beat_ = context_.now + context_.timing.beat();
  for (auto next = sessions_.upper_bound(local_peer); next != sessions_.end();) {
    auto& [peer, session] = *next++;
    check(peer, session);
  }
}

void Attendance::check(PeerId peer, Session& session) {
  const Time now = context_.now;
  if (now >= session.gone_at) return dismiss(peer, std::string(session.broke), true);
  next_beat_ = std::min(next_beat_, session.gone_at);
  const auto silence = now - std::max(session.heard, context_.woke);
  if (now >= context_.patience_end(session.heard) || (now >= hurry_end_ && silence >= hurried_patience)) {
    return dismiss(peer, silence_verdict(context_.since(session.heard), context_.timing), false);
  }
  if (!session.line || silence >= context_.timing.doubt()) probe(peer, session);
  if (silence >= silence_reported_after && !std::exchange(session.is_reported, true)) {
    context_.warn(silence_warning(session.door.host));
  }
}

Time Attendance::deadline() const { return beats() ? next_beat_ : never; }

void Attendance::send(PeerId peer, const Message& message) {
  const auto found = sessions_.find(peer);
  if (found == sessions_.end()) return;  // its loss is yet to be taken
  Session& session = found->second;
  if (peer != local_peer && !session.backlog.keep(message)) return;
  if (session.line) context_.send(*session.line, message);
}

void Attendance::broadcast(const Message& message) {
  for (const auto& [peer, _] : sessions_) send(peer, message);
}

void Attendance::dismiss(PeerId peer, const std::string& how, bool is_gone) {
  const Session session = std::move(sessions_.extract(peer).mapped());
  names_.erase(session.door.id);
  if (session.line) {
    lines_.erase(*session.line);
    context_.reply(*session.line, Dismissed{});
  }
  if (session.probe) {
    probes_.erase(*session.probe);
    context_.hang_up(*session.probe);
  }
  losses_.push_back({peer, how, is_gone ? context_.now : session.heard + context_.timing.vacated()});
}

void Attendance::end(const Goodbye& goodbye) {
  for (const auto& [line, _] : std::exchange(lines_, {})) context_.reply(line, goodbye);
  for (const auto& [line, _] : std::exchange(probes_, {})) context_.hang_up(line);
  sessions_.clear();
}

}  // namespace idistrun::membership
