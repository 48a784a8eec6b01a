#include "rendezvous/session/client_session.hpp"

#include <algorithm>
#include <utility>

#include "rendezvous/session/liveness.hpp"

namespace idistrun::membership {

Link::Link(Context& context, Contact coordinator, std::function<Hello()> hello)
    : context_(context),
      coordinator_(std::move(coordinator)),
      hello_(std::move(hello)),
      calls_{context.call(coordinator_)},
      lease_start_(context.now),
      heard_(context.now),
      next_beat_(context.now) {}

Link::Link(Context& context, const Found& found, std::function<Hello()> hello)
    : context_(context),
      coordinator_{.host = "the listening node", .address = found.route.address, .port = found.route.port},
      hello_(std::move(hello)),
      found_port_(found.route.port),
      lease_start_(context.now),
      heard_(context.now),
      next_beat_(context.now) {
  on(Answered{found.line, found.route});
}

void Link::on(const Answered& event) {
  calls_.erase(event.line);
  for (const LineId call : std::exchange(calls_, {})) context_.hang_up(call);
  if (line_) old_lines_.push_back(*line_);
  line_ = event.line;
  route_ = event.route;
  coordinator_.address = route_.address;
  is_line_welcome_ = false;
  next_beat_ = context_.now + 2 * context_.timing.beat();
  introduce();
}

void Link::introduce() {
  if (std::exchange(has_spoken_, true))
    return context_.send(*line_, Resume{context_.id(), ++attempt_, backlog_.received()});
  lease_start_ = context_.now;
  context_.send(*line_, hello_());
}

void Link::on(const Unanswered& event) {
  calls_.erase(event.line);
  if (!event.objection.empty()) {
    loss_ = {is_welcome_ ? broke_ : event.objection, false, !is_welcome_};
  } else if (event.refused && (!is_welcome_ || !context_.is_elastic())) {
    // It may be a firewall's, which matters only where another generation could follow.
    loss_ = {broke_, true};
  } else if (!is_welcome_) {
    loss_ = {"it does not answer"};
  }
}

void Link::on(const Closed& event) {
  line_.reset();
  if (!is_welcome_) {
    loss_ = {event.how, false, event.kind == Closed::Kind::mismatch};
  } else if (std::exchange(is_line_welcome_, false)) {
    broke_ = event.how;
    if (context_.is_elastic() && event.kind == Closed::Kind::by_peer) context_.suspects.push_back(coordinator_);
    calls_.insert(context_.call(coordinator_));
  }
}

void Link::on(const Received& event) {
  if (loss_) return;
  const Message& message = event.message;
  if (const auto* welcome = std::get_if<Welcome>(&message)) return hear(*welcome);
  if (const auto* goodbye = std::get_if<Goodbye>(&message)) {
    loss_ = {goodbye->gone ? "it has left" : "it has stepped down"};
    if (goodbye->gone && is_welcome_) context_.note_gone(coordinator_.id);
  } else if (std::holds_alternative<Dismissed>(message)) {
    loss_ = {"it had given this node up"};
  } else if (!is_line_welcome_) {
    if (!is_welcome_ && std::holds_alternative<Finish>(message)) messages_.push_back(message);
  } else if (const auto* pong = std::get_if<Pong>(&message)) {
    hear(*pong);
  } else {
    backlog_.count(message);
    messages_.push_back(message);
  }
}

void Link::hear(const Welcome& message) {
  if (is_line_welcome_) return;
  if (context_.charter && !context_.config.has_registry && message.epoch < context_.epoch) {
    loss_ = {"it has been voted out"};
    return;
  }
  is_welcome_ = is_line_welcome_ = true;
  coordinator_.id = message.id;
  coordinator_.host = message.host;
  if (message.door != 0) coordinator_.port = message.door;
  hang_up_others();
  backlog_.confirm(message.received);
  for (const Message& each : backlog_.unconfirmed()) context_.send(*line_, each);
  context_.heard = heard_ = context_.now;
  echo_ = message.sent;
  // A new lease is only as good as the coordinator's mandate, which its first answer tells.
  if (attempt_ == 0 && context_.is_elastic()) is_leased_ = false;
  next_beat_ = context_.now + context_.timing.beat();
  if (attempt_ > 0 || context_.is_elastic()) ping();
}

void Link::hear(const Pong& message) {
  context_.heard = heard_ = context_.now;
  echo_ = message.sent;
  backlog_.confirm(message.received);
  const Time start = context_.time_of(message.echo) - message.age;
  lease_start_ = std::exchange(is_leased_, true) ? std::max(lease_start_, start) : start;
  if (std::exchange(is_reported_, false)) context_.warn("the coordinator answers again");
  for (const LineId call : std::exchange(calls_, {})) context_.hang_up(call);
}

void Link::ping() { context_.send(*line_, Ping{context_.stamp(), echo_, backlog_.received()}); }

Time Link::expiry() const {
  const Time end =
      is_welcome_ ? context_.patience_end(lease_start_) : std::max(lease_start_, context_.woke) + 2 * call_patience;
  return hurry_end_ == never ? end : std::min(end, std::max(hurry_end_, heard_ + hurried_patience));
}

void Link::tick() {
  if (loss_ || !beats()) return;
  // Its last words may still be on the session's line.
  if (context_.is_gone(coordinator_.id) &&
      (!is_line_welcome_ || context_.now >= context_.gone_since(coordinator_.id) + context_.timing.beat())) {
    loss_ = {broke_};
    return;
  }
  if (context_.now >= expiry()) {
    const bool is_heard = context_.now - heard_ < context_.timing.doubt();
    loss_ = {is_heard ? "it is cut off from the other nodes"
                      : silence_verdict(context_.since(heard_), context_.timing)};
    return;
  }
  if (!is_welcome_ || context_.now < next_beat_) return;
  next_beat_ = context_.now + context_.timing.beat();
  if (is_line_welcome_) ping();
  if (is_local()) return;
  // TCP backs off during a break, and could stay silent for as long again after it.
  const bool is_pressed = context_.now >= lease_start_ + context_.timing.lease() / 2;
  if (!is_line_welcome_ ||
      context_.now >= heard_ + (is_pressed ? 2 * context_.timing.beat() : context_.timing.doubt())) {
    calls_.insert(context_.call(coordinator_));
  }
  const auto silence = context_.now - std::max(heard_, context_.woke);
  if (silence >= silence_reported_after && !std::exchange(is_reported_, true)) {
    context_.warn(silence_warning(coordinator_.host));
  }
}

Time Link::deadline() const {
  if (!beats()) return never;
  return is_welcome_ ? std::min(next_beat_, expiry()) : expiry();
}

void Link::send(const Message& message) {
  if (!has_spoken_ || (beats() && !backlog_.keep(message))) return;
  // Without pings nothing is ever confirmed, but neither does such a line break.
  if (is_line_welcome_ || !beats()) context_.send(*line_, message);
}

void Link::hurry() { hurry_end_ = std::min(hurry_end_, context_.now + hurried_patience); }

void Link::end(const Goodbye& goodbye) {
  if (line_) context_.reply(*std::exchange(line_, std::nullopt), goodbye);
  hang_up_others();
}

void Link::hang_up_others() {
  for (const LineId call : std::exchange(calls_, {})) context_.hang_up(call);
  for (const LineId line : std::exchange(old_lines_, {})) context_.hang_up(line);
}

std::vector<Message> Link::take_messages() {
  if ((is_leased_ && !is_lease_over()) || !context_.is_elastic()) return std::exchange(messages_, {});
  const auto start =
      std::ranges::find_if(messages_, [](const Message& each) { return std::holds_alternative<Start>(each); });
  std::vector<Message> before(messages_.begin(), start);
  messages_.erase(messages_.begin(), start);
  return before;
}

Contact Link::coordinator_for_others() const {
  Contact contact = coordinator_;
  if (route_.is_near) contact.address.clear();
  return contact;
}

Route Link::route_for(const Start& start) const {
  Route route = route_;
  route.port = start.serves_store ? found_port_ : 0;
  // On the coordinator's machine our own line may run over loopback, which says nothing of the way to other machines.
  if (route.is_near && !start.coordinator_address.empty())
    route.address = route.own_address = start.coordinator_address;
  return route;
}

}  // namespace idistrun::membership
