#include "rendezvous/net/port.hpp"

#include <sys/resource.h>

#include <array>
#include <utility>

#include "rendezvous/net/coroutine.hpp"
#include "rendezvous/net/socket_owner.hpp"

namespace idistrun::net {
namespace {

using namespace std::chrono_literals;

constexpr int warnings_shown = 10;
constexpr int starved_accepts_limit = 60;

// Strangers must leave enough descriptors for the job itself.
std::size_t stranger_capacity() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return std::min<std::size_t>(stranger_limit, files.rlim_cur / 4 + 1);
}

}  // namespace

Port::Port(Listener listener, Secret secret, Handlers handlers)
    : listener_(std::move(listener)),
      secret_(std::move(secret)),
      handlers_(std::move(handlers)),
      capacity_(stranger_capacity()) {
  spawn(listener_.acceptor.get_executor(), accept());
}

int Port::number() const { return listener_.acceptor.is_open() ? listener_.acceptor.local_endpoint().port() : 0; }

void Port::release(bool keep_claim) {
  error_code ignored;
  listener_.acceptor.close(ignored);
  listener_.twin.close(ignored);
  if (!keep_claim) listener_.claim.close(ignored);
  while (!strangers_.empty()) evict_oldest();
}

asio::awaitable<void> Port::accept() {
  const auto executor = listener_.acceptor.get_executor();
  int starved = 0;
  while (listener_.acceptor.is_open()) {
    error_code error;
    Socket socket = co_await listener_.acceptor.async_accept(into(error));
    if (!listener_.acceptor.is_open()) break;
    if (error) {
      // Workers that can never reach the store would hang until their own timeouts.
      if (error == asio::error::no_descriptors && strangers_.empty() && ++starved > starved_accepts_limit) {
        throw std::system_error(EMFILE, std::generic_category(), "accept");
      }
      if (!strangers_.empty()) evict_oldest();
      co_await pause(50ms);
      continue;
    }
    starved = 0;
    if (strangers_.size() >= capacity_) evict_oldest();
    const auto caller = std::make_shared<Socket>(std::move(socket));
    strangers_[++arrivals_] = {caller, std::chrono::steady_clock::now() + stranger_timeout};
    spawn(executor, identify(arrivals_, caller));
    if (!std::exchange(expiring_, true)) spawn(executor, expire());
  }
}

asio::awaitable<void> Port::identify(std::uint64_t number, std::shared_ptr<Socket> socket) {
  char first = 0;
  error_code error;
  co_await socket->async_receive(asio::buffer(&first, 1), Socket::message_peek, into(error));
  if (!error && socket->is_open() && first != magic.front()) {
    handlers_.store_client(std::move(*socket));
  } else if (!error) {
    co_await greet(*socket);
  }
  strangers_.erase(number);
}

asio::awaitable<void> Port::greet(Socket& socket) {
  Secret secret = secret_;
  if (secret.use == Secret::Use::between_machines && !is_owners(socket)) secret.use = Secret::Use::always;
  Framing framing(Framing::Side::coordinator, std::move(secret));
  const std::string address = route_of(socket).address;
  error_code error;
  // So few bytes always fit the buffer of a new socket.
  socket.send(asio::buffer(framing.greeting()), 0, error);
  std::array<char, 1024> buffer;
  try {
    while (!error) {
      const std::size_t size = co_await socket.async_read_some(asio::buffer(buffer), into(error));
      framing.feed({buffer.data(), size});
      if (const auto payload = framing.next(); payload && socket.is_open()) {
        handlers_.launcher({std::move(socket), std::move(framing)}, *payload);
        break;
      }
    }
  } catch (const OtherJob&) {
    co_return;  // It knows, and goes on to its next guess.
  } catch (const Mismatch& mismatch) {
    socket.send(asio::buffer(rejection), 0, error);
    if (++warnings_ <= warnings_shown) handlers_.warn("refused a node at " + address + ": " + mismatch.what());
  } catch (const ProtocolError&) {
    co_return;  // Port scans and health checks are not the user's concern.
  }
}

asio::awaitable<void> Port::expire() {
  while (!strangers_.empty()) {
    if (const auto left = strangers_.begin()->second.expiry - std::chrono::steady_clock::now(); left > 0s) {
      co_await pause(left);
    } else {
      evict_oldest();
    }
  }
  expiring_ = false;
}

void Port::evict_oldest() {
  error_code ignored;
  strangers_.extract(strangers_.begin()).mapped().socket->close(ignored);
}

}  // namespace idistrun::net
