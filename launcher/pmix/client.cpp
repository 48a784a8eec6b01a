#include "launcher/pmix/client.hpp"

#include <poll.h>

#include <boost/asio/write.hpp>
#include <utility>

#include "launcher/pmix/port_key.hpp"

namespace idistrun::pmix {

namespace asio = boost::asio;
using boost::system::error_code;

Client::Client(Socket socket, std::string name_space)
    : socket_(std::move(socket)), server_(socket_.get_executor()), name_space_(std::move(name_space)) {}

void Client::start(Handlers handlers) {
  handlers_ = std::move(handlers);
  receive_greeting();
}

void Client::receive_greeting() {
  socket_.async_read_some(asio::buffer(requests_), [this, self = shared_from_this()](error_code error, size_t size) {
    if (!socket_.is_open()) return;
    opening_.append(requests_.data(), size);
    greeting_ = read_greeting(opening_, name_space_);
    if (error || greeting_.state == Greeting::State::junk) return end(socket_);
    greeting_.state == Greeting::State::whole ? handlers_.greeted(greeting_.rank) : receive_greeting();
  });
}

void Client::pass_through(int port, const std::string& credential) {
  is_passed_through_ = true;
  opening_.replace(greeting_.credential_offset, credential_size, credential);
  const asio::ip::tcp::endpoint server(asio::ip::address_v4::loopback(), static_cast<asio::ip::port_type>(port));
  error_code ignored;  // connecting tries again, and reports it
  server_.open(server.protocol(), ignored);
  sign_segments(server_.native_handle(), credential);
  server_.async_connect(server, [this, self = shared_from_this()](error_code error) {
    if (error) return end(server_);
    for (Socket* each : {&socket_, &server_}) each->set_option(asio::ip::tcp::no_delay(true), error);
    asio::async_write(server_, asio::buffer(opening_), [this, self](error_code failure, size_t /*size*/) {
      if (failure) return end(server_);
      copy(socket_, server_, requests_);
      copy(server_, socket_, answers_);
    });
  });
}

void Client::copy(Socket& from, Socket& to, Buffer& buffer) {
  from.async_read_some(asio::buffer(buffer), [&, this, self = shared_from_this()](error_code error, size_t size) {
    if (error) return end(from);
    asio::async_write(to, asio::buffer(buffer, size), [&, this, self](error_code failure, size_t /*size*/) {
      failure ? end(to) : copy(from, to, buffer);
    });
  });
}

void Client::end(const Socket& broken) {
  if (!socket_.is_open()) return;
  if (&broken == &server_) return handlers_.dropped();
  close();
  handlers_.closed();
}

void Client::close() {
  error_code ignored;
  socket_.close(ignored);
  server_.close(ignored);
}

bool Client::has_hung_up() {
  pollfd state{.fd = socket_.native_handle(), .events = POLLRDHUP};
  return !socket_.is_open() || poll(&state, 1, 0) > 0;
}

}  // namespace idistrun::pmix
