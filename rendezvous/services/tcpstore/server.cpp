#include "rendezvous/services/tcpstore/server.hpp"

#include <sys/socket.h>

#include <array>
#include <utility>

namespace idistrun::services {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

// Holds a buffer for no more than the usual request, so that thousands of idle clients cost almost nothing. Waiting for
// readiness would need none, but Asio pays a call to epoll_ctl for each such wait. While a reply is stuck it takes no
// further request, which bounds the outbox to one reply.
class StoreServer::Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(StoreServer& server, ClientId id, tcp::socket socket)
      : server_(&server), id_(id), socket_(std::move(socket)) {
    error_code ignored;
    socket_.set_option(tcp::no_delay(true), ignored);
    socket_.non_blocking(true, ignored);
  }

  void await_requests() {
    if (std::exchange(reading_, true)) return;
    socket_.async_read_some(asio::buffer(inbox_), [self = shared_from_this()](error_code error, std::size_t size) {
      self->reading_ = false;
      if (self->server_) error ? self->close() : self->take(size);
    });
  }

  void send(std::string_view bytes) {
    const bool idle = outbox_.empty();
    outbox_ += bytes;
    if (idle) write();
  }

  void detach() {
    server_ = nullptr;
    error_code ignored;
    socket_.close(ignored);
  }

 private:
  void take(std::size_t size) {
    parser_.feed({inbox_.data(), size});
    if (size == inbox_.size()) {
      std::array<char, 65536> more;
      error_code left_to_the_next_read;
      parser_.feed({more.data(), socket_.read_some(asio::buffer(more), left_to_the_next_read)});
    }
    serve_requests();
  }

  void serve_requests() {
    try {
      while (outbox_.empty()) {
        auto request = parser_.next();
        if (!request) return await_requests();
        server_->keys_.apply(id_, std::move(*request), server_->replies_);
        server_->deliver();
      }
    } catch (const BadRequest& bad) {
      server_->deliver();
      if (parser_.validated() && server_->warn_) {
        std::exchange(server_->warn_, nullptr)(std::string("closed a worker's connection to the store, which sent ") +
                                               bad.what() + "; with --store rank0, PyTorch serves the store itself");
      }
      close();
    }
  }

  void write() {
    error_code error;
    while (!error && written_ < outbox_.size()) written_ += socket_.write_some(asio::buffer(outbox_) + written_, error);
    if (error != asio::error::would_block) {
      // On an error too: what the client sent before it left must still be applied, and then reading finds the end.
      std::string().swap(outbox_);
      written_ = 0;
      return;
    }
    socket_.async_wait(tcp::socket::wait_write, [self = shared_from_this()](error_code /*error*/) {
      if (!self->server_) return;
      self->write();
      self->serve_requests();
    });
  }

  void close() {
    server_->keys_.forget(id_);
    server_->connections_.erase(id_);
    detach();
  }

  StoreServer* server_;  // null once closed
  ClientId id_;
  tcp::socket socket_;
  std::array<char, 256> inbox_{};
  RequestParser parser_;
  std::string outbox_;
  std::size_t written_ = 0;
  bool reading_ = false;
};

StoreServer::~StoreServer() {
  for (const auto& [_, connection] : connections_) connection->detach();
}

void StoreServer::serve(tcp::socket socket) {
  char first = 0;
  recv(socket.native_handle(), &first, 1, MSG_PEEK | MSG_DONTWAIT);
  if (starts_http(first)) return serve_http(std::move(socket), http_);
  const ClientId id = next_client_++;
  const auto& connection = connections_[id] = std::make_shared<Connection>(*this, id, std::move(socket));
  connection->await_requests();
}

void StoreServer::deliver() {
  for (const StoreReply& reply : replies_) connections_.at(reply.client)->send(reply.bytes);
  replies_.clear();
}

}  // namespace idistrun::services
