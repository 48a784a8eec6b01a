#include "rendezvous/session/client_session.hpp"

#include <algorithm>
#include <utility>

#include "rendezvous/session/liveness.hpp"

namespace idistrun::membership {

ClientSession::ClientSession(Context& context, Consensus& consensus, Contact coordinator, std::function<Hello()> hello)
    : context_(context),
      consensus_(consensus),
      coordinator_(std::move(coordinator)),
      hello_(std::move(hello)),
      calls_{context.call(coordinator_)} {}

ClientSession::ClientSession(Context& context, Consensus& consensus, const Found& found, std::function<Hello()> hello)
    : context_(context),
      consensus_(consensus),
      coordinator_{.host = "the listening node", .address = found.route.address, .port = found.route.port},
      hello_(std::move(hello)),
      found_port_(found.route.port) {
  on(Answered{found.connection, found.route});
}

void ClientSession::on(const Answered& event) {
  calls_.erase(event.connection);
  for (const ConnectionId call : std::exchange(calls_, {})) context_.hang_up(call);
  if (connection_) old_connections_.push_back(*connection_);
  connection_ = event.connection;
  route_ = event.route;
  coordinator_.address = route_.address;
  is_connection_welcome_ = false;
  next_beat_ = context_.now + 2 * context_.timing.beat();
  if (std::exchange(has_spoken_, true))
    return context_.send(*connection_, Resume{context_.id(), ++attempt_, backlog_.received()});
  lease_start_ = context_.now;
  context_.send(*connection_, hello_());
}

void ClientSession::on(const Unanswered& event) {
  calls_.erase(event.connection);
  if (!event.objection.empty()) {
    loss_ = {is_welcome_ ? broke_ : Disconnect{Disconnect::Kind::broken, event.objection}, false, !is_welcome_};
  } else if (event.refused && (!is_welcome_ || !context_.is_elastic())) {
    // It may be a firewall's, which matters only where another generation could follow.
    loss_ = {broke_, true};
  } else if (!is_welcome_) {
    loss_ = {Disconnect{Disconnect::Kind::unanswered}};
  }
}

void ClientSession::on(const Closed& event) {
  connection_.reset();
  if (!is_welcome_) {
    loss_ = {{Disconnect::Kind::broken, event.how}, false, event.kind == Closed::Kind::mismatch};
  } else if (std::exchange(is_connection_welcome_, false)) {
    broke_ = {Disconnect::Kind::broken, event.how};
    if (context_.is_elastic() && event.kind == Closed::Kind::by_peer) context_.suspects.push_back(coordinator_);
    calls_.insert(context_.call(coordinator_));
  }
}

void ClientSession::on(const Received& event) {
  if (loss_) return;
  const Message& message = event.message;
  if (const auto* welcome = std::get_if<Welcome>(&message)) return hear(*welcome);
  if (const auto* goodbye = std::get_if<Goodbye>(&message)) {
    loss_ = {Disconnect{goodbye->gone ? Disconnect::Kind::left : Disconnect::Kind::stepped_down}};
    if (goodbye->gone && is_welcome_) context_.note_gone(coordinator_.id);
  } else if (std::holds_alternative<Dismissed>(message)) {
    loss_ = {Disconnect{Disconnect::Kind::dismissed_us}};
  } else if (!is_connection_welcome_) {
    if (!is_welcome_ && std::holds_alternative<Finish>(message)) messages_.push_back(message);
  } else if (const auto* pong = std::get_if<Pong>(&message)) {
    hear(*pong);
  } else {
    backlog_.count(message);
    messages_.push_back(message);
  }
}

void ClientSession::hear(const Welcome& message) {
  if (is_connection_welcome_) return;
  if (consensus_.is_outdated(message.term)) {
    loss_ = {Disconnect{Disconnect::Kind::voted_out}};
    return;
  }
  is_welcome_ = is_connection_welcome_ = true;
  coordinator_.id = message.id;
  coordinator_.host = message.host;
  if (message.peer_port != 0) coordinator_.port = message.peer_port;
  hang_up_others();
  backlog_.confirm(message.received);
  for (const Message& each : backlog_.unconfirmed()) context_.send(*connection_, each);
  consensus_.note_contact();
  heard_ = context_.now;
  echo_ = message.sent;
  // A new lease is only as good as the coordinator's leadership, which its first answer tells.
  if (attempt_ == 0 && context_.is_elastic()) is_leased_ = false;
  next_beat_ = context_.now + context_.timing.beat();
  if (attempt_ > 0 || context_.is_elastic()) ping();
}

void ClientSession::hear(const Pong& message) {
  consensus_.note_contact();
  heard_ = context_.now;
  echo_ = message.sent;
  backlog_.confirm(message.received);
  const Time start = context_.time_of(message.echo) - message.age;
  lease_start_ = std::exchange(is_leased_, true) ? std::max(lease_start_, start) : start;
  if (std::exchange(is_reported_, false)) context_.warn("the coordinator answers again");
  for (const ConnectionId call : std::exchange(calls_, {})) context_.hang_up(call);
}

void ClientSession::ping() { context_.send(*connection_, Ping{context_.stamp(), echo_, backlog_.received()}); }

Time ClientSession::expiry() const {
  const Time end =
      is_welcome_ ? context_.lease_end(lease_start_) : std::max(lease_start_, context_.woke) + 2 * call_timeout;
  return hurry_end_ == never ? end : std::min(end, std::max(hurry_end_, heard_ + hurried_timeout));
}

void ClientSession::tick() {
  if (loss_ || !beats()) return;
  // Its last words may still be on the session's connection.
  if (context_.is_gone(coordinator_.id) &&
      (!is_connection_welcome_ || context_.now >= context_.gone_since(coordinator_.id) + context_.timing.beat())) {
    loss_ = {broke_};
    return;
  }
  if (context_.now >= expiry()) {
    const bool is_heard = context_.now - heard_ < context_.timing.doubt();
    loss_ = {is_heard ? Disconnect{Disconnect::Kind::cut_off}
                      : lost_to_silence(context_.since(heard_), context_.timing)};
    return;
  }
  if (!is_welcome_ || context_.now < next_beat_) return;
  next_beat_ = context_.now + context_.timing.beat();
  if (is_connection_welcome_) ping();
  if (is_local()) return;
  // TCP backs off during a break, and could stay silent for as long again after it.
  const bool is_pressed = context_.now >= lease_start_ + context_.timing.lease() / 2;
  if (!is_connection_welcome_ ||
      context_.now >= heard_ + (is_pressed ? 2 * context_.timing.beat() : context_.timing.doubt())) {
    calls_.insert(context_.call(coordinator_));
  }
  const auto silence = context_.now - std::max(heard_, context_.woke);
  if (silence >= silence_reported_after && !std::exchange(is_reported_, true)) {
    context_.warn(silence_warning(coordinator_.host));
  }
}

Time ClientSession::deadline() const {
  if (!beats()) return never;
  return is_welcome_ ? std::min(next_beat_, expiry()) : expiry();
}

void ClientSession::send(const Message& message) {
  if (!has_spoken_ || (beats() && !backlog_.keep(message))) return;
  // Without pings nothing is ever confirmed, but neither does such a connection break.
  if (is_connection_welcome_ || !beats()) context_.send(*connection_, message);
}

void ClientSession::hurry() { hurry_end_ = std::min(hurry_end_, context_.now + hurried_timeout); }

void ClientSession::end(const Goodbye& goodbye) {
  if (connection_) context_.reply(*std::exchange(connection_, std::nullopt), goodbye);
  hang_up_others();
}

void ClientSession::hang_up_others() {
  for (const ConnectionId call : std::exchange(calls_, {})) context_.hang_up(call);
  for (const ConnectionId connection : std::exchange(old_connections_, {})) context_.hang_up(connection);
}

std::vector<Message> ClientSession::take_messages() {
  if ((is_leased_ && !is_lease_over()) || !context_.is_elastic()) return std::exchange(messages_, {});
  const auto start =
      std::ranges::find_if(messages_, [](const Message& each) { return std::holds_alternative<Start>(each); });
  std::vector<Message> before(messages_.begin(), start);
  messages_.erase(messages_.begin(), start);
  return before;
}

Contact ClientSession::coordinator_for_others() const {
  Contact contact = coordinator_;
  if (route_.is_near) contact.address.clear();
  return contact;
}

Route ClientSession::route_for(const Start& start) const {
  Route route = route_;
  route.port = start.serves_store ? found_port_ : 0;
  // On the coordinator's machine our own connection may run over loopback, which says nothing of the way to other
  // machines.
  if (route.is_near && !start.coordinator_address.empty())
    route.address = route.own_address = start.coordinator_address;
  return route;
}

}  // namespace idistrun::membership
