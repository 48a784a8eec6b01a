#include "rendezvous/net/connections.hpp"

#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <utility>

#include "rendezvous/protocol/codec.hpp"

namespace idistrun::net {
namespace {

constexpr std::chrono::seconds farewell_timeout{1};

}  // namespace

Connections::Connections(boost::asio::any_io_executor executor, Secret secret,
                         std::function<void(membership::Event)> deliver)
    : executor_(std::move(executor)), secret_(std::move(secret)), deliver_(std::move(deliver)) {}

Connections::ConnectionId Connections::adopt(Greeted greeted) {
  open(last_adopted_ += 2, std::move(greeted));
  return last_adopted_;
}

void Connections::open(ConnectionId connection, Greeted greeted) {
  const membership::Route route = route_of(greeted.socket);
  const auto frame = [this, connection, route](const std::string& payload) {
    deliver_(membership::Received{connection, membership::decode(payload), route});
  };
  const auto closed = [this, connection](const std::string& how, membership::Closed::Kind kind) {
    connections_.erase(connection) > 0 ? deliver_(membership::Closed{connection, how, kind}) : forget(connection);
  };
  connections_[connection] = {.socket = FramedSocket::open(std::move(greeted), {frame, closed}), .route = route};
}

void Connections::call(ConnectionId connection, const std::string& hosts, int port) {
  connections_[connection].dialling =
      Dialling::start(executor_, hosts, port, secret_, [this, connection](Dialled dialled) {
        using Result = Dialled::Result;
        if (dialled.connection) {
          open(connection, std::move(*dialled.connection));
          return deliver_(membership::Answered{connection, connections_.at(connection).route});
        }
        connections_.erase(connection);
        deliver_(membership::Unanswered{connection, dialled.result == Result::refused,
                                        dialled.result >= Result::other_job  ? dialled.detail
                                        : dialled.result == Result::stranger ? "another program has its port"
                                                                             : "",
                                        dialled.result >= Result::other_job});
      });
}

void Connections::call_self(ConnectionId connection, const membership::Route& route) {
  const ConnectionId other = last_adopted_ += 2;
  connections_[connection] = {.other_end = other, .route = route};
  connections_[other] = {.other_end = connection, .route = route};
  post(connection, membership::Answered{connection, route});
}

void Connections::send(ConnectionId connection, const membership::Message& message) {
  const auto found = connections_.find(connection);
  if (found == connections_.end()) return;  // its end is yet to be heard of
  const Connection& entry = found->second;
  if (entry.socket) entry.socket->send(membership::encode(message));
  if (entry.socket && std::holds_alternative<membership::Watch>(message)) entry.socket->keep_alive();
  // Through the codec, so that text which is not UTF-8 changes in the same way as the other nodes' does.
  if (entry.other_end)
    post(*entry.other_end,
         membership::Received{*entry.other_end, membership::decode(membership::encode(message)), entry.route});
}

void Connections::post(ConnectionId connection, membership::Event event) {
  boost::asio::post(executor_, [this, connection, event = std::move(event)] {
    if (!connections_.contains(connection)) return;
    if (std::holds_alternative<membership::Closed>(event)) connections_.erase(connection);
    deliver_(event);
  });
}

void Connections::hang_up(ConnectionId connection) {
  const auto node = connections_.extract(connection);
  if (!node) return;
  const Connection& entry = node.mapped();
  if (entry.dialling) entry.dialling->cancel();
  if (entry.other_end) post(*entry.other_end, membership::Closed{*entry.other_end, "it has ended"});
  if (!entry.socket) return;
  entry.socket->finish();
  closing_[connection] = entry.socket;
  auto timer = std::make_shared<boost::asio::steady_timer>(executor_, farewell_timeout);
  timer->async_wait([this, timer, connection](boost::system::error_code /*error*/) { forget(connection); });
}

void Connections::forget(ConnectionId connection) {
  if (const auto node = closing_.extract(connection)) node.mapped()->abort();
  if (closing_.empty() && drained_) std::exchange(drained_, nullptr)();
}

void Connections::drain(std::function<void()> done) {
  if (closing_.empty()) return done();
  drained_ = std::move(done);
}

}  // namespace idistrun::net
