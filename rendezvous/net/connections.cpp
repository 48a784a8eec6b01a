#include "rendezvous/net/connections.hpp"

#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <utility>

#include "rendezvous/net/address.hpp"
#include "rendezvous/net/codec.hpp"

namespace idistrun::net {
namespace {

constexpr std::chrono::seconds farewell_patience{1};

}  // namespace

membership::Route route_of(const Socket& socket) {
  boost::system::error_code ignored;
  membership::Route route{remote_address(socket), socket.remote_endpoint(ignored).port(), local_address(socket)};
  route.is_near = is_loopback(route.address) || route.address == route.own_address;
  return route;
}

Lines::Lines(boost::asio::any_io_executor executor, Secret secret, std::function<void(membership::Event)> deliver)
    : executor_(std::move(executor)), secret_(std::move(secret)), deliver_(std::move(deliver)) {}

Lines::LineId Lines::adopt(Greeted greeted) {
  open(last_adopted_ += 2, std::move(greeted));
  return last_adopted_;
}

void Lines::open(LineId line, Greeted greeted) {
  const membership::Route route = route_of(greeted.socket);
  const auto frame = [this, line, route](const std::string& payload) {
    deliver_(membership::Received{line, decode(payload), route});
  };
  const auto closed = [this, line](const std::string& how, membership::Closed::Kind kind) {
    lines_.erase(line) > 0 ? deliver_(membership::Closed{line, how, kind}) : forget(line);
  };
  lines_[line] = {.channel = Channel::open(std::move(greeted), {frame, closed}), .route = route};
}

void Lines::call(LineId line, const std::string& hosts, int port) {
  lines_[line].dialling = Dialling::start(executor_, hosts, port, secret_, [this, line](Dialled dialled) {
    using Result = Dialled::Result;
    if (dialled.line) {
      open(line, std::move(*dialled.line));
      return deliver_(membership::Answered{line, lines_.at(line).route});
    }
    lines_.erase(line);
    deliver_(membership::Unanswered{line, dialled.result == Result::refused,
                                    dialled.result >= Result::other_job  ? dialled.detail
                                    : dialled.result == Result::stranger ? "another program has its port"
                                                                         : "",
                                    dialled.result >= Result::other_job});
  });
}

void Lines::call_self(LineId line, const membership::Route& route) {
  const LineId other = last_adopted_ += 2;
  lines_[line] = {.other_end = other, .route = route};
  lines_[other] = {.other_end = line, .route = route};
  post(line, membership::Answered{line, route});
}

void Lines::send(LineId line, const membership::Message& message) {
  const auto found = lines_.find(line);
  if (found == lines_.end()) return;  // its end is yet to be heard of
  const Line& entry = found->second;
  if (entry.channel) entry.channel->send(encode(message));
  if (entry.channel && std::holds_alternative<membership::Watch>(message)) entry.channel->keep_alive();
  // Through the codec, so that text which is not UTF-8 changes in the same way as the other nodes' does.
  if (entry.other_end)
    post(*entry.other_end, membership::Received{*entry.other_end, decode(encode(message)), entry.route});
}

void Lines::post(LineId line, membership::Event event) {
  boost::asio::post(executor_, [this, line, event = std::move(event)] {
    if (!lines_.contains(line)) return;
    if (std::holds_alternative<membership::Closed>(event)) lines_.erase(line);
    deliver_(event);
  });
}

void Lines::hang_up(LineId line) {
  const auto node = lines_.extract(line);
  if (!node) return;
  const Line& entry = node.mapped();
  if (entry.dialling) entry.dialling->cancel();
  if (entry.other_end) post(*entry.other_end, membership::Closed{*entry.other_end, "it has ended"});
  if (!entry.channel) return;
  entry.channel->finish();
  closing_[line] = entry.channel;
  auto timer = std::make_shared<boost::asio::steady_timer>(executor_, farewell_patience);
  timer->async_wait([this, timer, line](boost::system::error_code /*error*/) { forget(line); });
}

void Lines::forget(LineId line) {
  if (const auto node = closing_.extract(line)) node.mapped()->abort();
  if (closing_.empty() && drained_) std::exchange(drained_, nullptr)();
}

void Lines::drain(std::function<void()> done) {
  if (closing_.empty()) return done();
  drained_ = std::move(done);
}

}  // namespace idistrun::net
