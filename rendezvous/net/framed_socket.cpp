#include "rendezvous/net/framed_socket.hpp"

#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <boost/asio/post.hpp>

#include "rendezvous/net/address.hpp"
#include "rendezvous/net/socket_owner.hpp"

namespace idistrun::net {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;
using Kind = membership::Closed::Kind;

constexpr std::size_t outbox_limit = 4 * frame_limit;

}  // namespace

membership::Route route_of(const Socket& socket) {
  error_code remote_error, local_error;
  const auto remote = unmapped(socket.remote_endpoint(remote_error)),
             local = unmapped(socket.local_endpoint(local_error));
  membership::Route route{remote_error ? "" : remote.address().to_string(), remote.port(),
                          local_error ? "" : local.address().to_string()};
  route.is_near = is_loopback(route.address) || route.address == route.own_address;
  return route;
}

std::shared_ptr<FramedSocket> FramedSocket::open(Greeted greeted, Handlers handlers) {
  auto self = std::make_shared<FramedSocket>(std::move(greeted), std::move(handlers));
  // The framing may hold whole frames already.
  asio::post(self->socket_.get_executor(), [self] { self->read(); });
  return self;
}

FramedSocket::FramedSocket(Greeted greeted, Handlers handlers)
    : socket_(std::move(greeted.socket)), framing_(std::move(greeted.framing)), handlers_(std::move(handlers)) {
  error_code ignored;
  socket_.set_option(asio::ip::tcp::no_delay(true), ignored);
  socket_.non_blocking(true, ignored);
}

void FramedSocket::send(const std::string& payload) {
  if (outbox_.size() > outbox_limit) {
    asio::post(socket_.get_executor(), [self = shared_from_this()] { self->fail("it stopped reading"); });
    return;
  }
  const bool idle = outbox_.empty();
  outbox_ += framing_.seal(payload);
  if (idle) write();
}

void FramedSocket::keep_alive() {
  constexpr int seconds = 15;
  error_code ignored;
  socket_.set_option(asio::socket_base::keep_alive(true), ignored);
  for (const int option : {TCP_KEEPIDLE, TCP_KEEPINTVL}) {
    setsockopt(socket_.native_handle(), IPPROTO_TCP, option, &seconds, sizeof seconds);
  }
}

void FramedSocket::finish() {
  finishing_ = true;
  if (outbox_.empty()) write();
}

void FramedSocket::abort() {
  error_code ignored;
  socket_.close(ignored);
}

void FramedSocket::read() {
  if (!socket_.is_open()) return;
  std::array<char, 16384> buffer;
  error_code error;
  const std::size_t size = socket_.read_some(asio::buffer(buffer), error);
  try {
    if (!finishing_) framing_.feed({buffer.data(), size});
    while (!finishing_ && socket_.is_open()) {
      const auto payload = framing_.next();
      if (!payload) break;
      handlers_.frame(*payload);
    }
  } catch (const Mismatch& mismatch) {
    return fail(mismatch.what(), Kind::mismatch);
  } catch (const ProtocolError& bad) {
    return fail(bad.what());
  }
  if (!error || error == asio::error::would_block)
    return socket_.async_wait(Socket::wait_read, [self = shared_from_this()](error_code /*error*/) { self->read(); });
  // A write may have been the one to hear of it.
  if (write_error_) error = write_error_;
  const bool is_reset = error == asio::error::connection_reset || error == asio::error::broken_pipe;
  if (!is_reset && error != asio::error::eof) return fail("the connection broke: " + error.message());
  fail("its launcher closed the connection", is_reset ? Kind::reset : Kind::by_peer);
}

void FramedSocket::write() {
  error_code error;
  while (!error && !outbox_.empty()) outbox_.erase(0, socket_.write_some(asio::buffer(outbox_), error));
  if (error == asio::error::would_block) {
    socket_.async_wait(Socket::wait_write, [self = shared_from_this()](error_code /*error*/) { self->write(); });
    return;
  }
  // After any other error, reading finds the end, and first the frames that came before it.
  if (!write_error_) write_error_ = error;
  outbox_.clear();
  if (finishing_) socket_.shutdown(Socket::shutdown_send, error);
}

void FramedSocket::fail(const std::string& how, Kind kind) {
  if (!socket_.is_open()) return;
  abort();
  handlers_.closed(how, kind);
}

}  // namespace idistrun::net
