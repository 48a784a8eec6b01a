#include "rendezvous/net/dial.hpp"

#include <array>
#include <boost/asio/post.hpp>
#include <sstream>
#include <utility>

#include "rendezvous/net/coroutine.hpp"
#include "rendezvous/net/socket_owner.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace idistrun::net {

using asio::ip::tcp;
using Result = Dialled::Result;

asio::awaitable<std::vector<std::string>> resolve(std::string host) {
  std::vector<std::string> addresses;
  error_code error;
  if (asio::ip::make_address(host, error); !error) {
    addresses.push_back(host);
    co_return addresses;
  }
  tcp::resolver resolver(co_await asio::this_coro::executor);
  const std::string service = "0";
  const auto results = co_await resolver.async_resolve(host, service, tcp::resolver::numeric_service, into(error));
  for (const auto& result : results) addresses.push_back(result.endpoint().address().to_string());
  co_return addresses;
}

asio::awaitable<Dialled> dial(std::shared_ptr<Socket> socket, std::string address, int port, Secret secret,
                              std::function<bool()> hold_back) {
  asio::steady_timer timeout(socket->get_executor(), membership::call_timeout);
  timeout.async_wait([socket](error_code cancelled) {
    if (!cancelled) socket->close(cancelled);
  });

  Dialled dialled;
  error_code error;
  const tcp::endpoint endpoint(asio::ip::make_address(address), static_cast<asio::ip::port_type>(port));
  co_await socket->async_connect(endpoint, into(error));
  // TCP lets a socket connect to itself, when its own port happens to be the one that nobody listens on.
  if (!error && socket->local_endpoint(error) == endpoint) error = asio::error::connection_refused;
  if (error) {
    dialled.result = error == asio::error::connection_refused  ? Result::refused
                     : error == asio::error::operation_aborted ? Result::silent
                                                               : Result::unreachable;
    dialled.detail = error.message();
    co_return dialled;
  }
  dialled.result = Result::mute;
  if (hold_back && hold_back()) co_return dialled;

  Framing framing(Framing::Side::member, std::move(secret));
  socket->send(asio::buffer(framing.greeting()), 0, error);
  std::array<char, 64> buffer;
  try {
    while (!error && !framing.greeted()) {
      const std::size_t size = co_await socket->async_read_some(asio::buffer(buffer), into(error));
      framing.feed({buffer.data(), size});
    }
    if (!error && framing.goes_without_secret() && !is_owners(*socket)) {
      throw Mismatch("it is another user's; give each job its own port");
    }
  } catch (const Mismatch& mismatch) {
    dialled.result = framing.is_of_this_job() ? Result::mismatch : Result::other_job;
    dialled.detail = mismatch.what();
  } catch (const ProtocolError&) {
    dialled.result = Result::stranger;
  }
  if (dialled.result == Result::mute && !error && socket->is_open()) {
    dialled.result = Result::greeted;
    dialled.connection.emplace(Greeted{std::move(*socket), std::move(framing)});
  }
  co_return dialled;
}

std::shared_ptr<Dialling> Dialling::start(const asio::any_io_executor& executor, const std::string& hosts, int port,
                                          const Secret& secret, Done done) {
  constexpr int host_limit = 16;
  auto self = std::make_shared<Dialling>();
  self->port_ = port;
  self->secret_ = secret;
  self->done_ = std::move(done);
  std::istringstream list(hosts + ",");
  for (std::string host; self->pending_ < host_limit && std::getline(list, host, ','); ++self->pending_) {
    asio::post(executor, [executor, self, host] { spawn(executor, try_host(self, host)); });
  }
  return self;
}

void Dialling::cancel() {
  done_ = nullptr;
  error_code ignored;
  for (const auto& socket : sockets_) socket->close(ignored);
}

asio::awaitable<void> Dialling::try_host(std::shared_ptr<Dialling> self, std::string host) {
  const auto executor = co_await asio::this_coro::executor;
  const std::vector<std::string> addresses = co_await resolve(host);
  self->pending_ += static_cast<int>(addresses.size());
  for (const std::string& address : addresses) spawn(executor, try_address(self, address));
  std::optional<Dialled> failure;
  if (addresses.empty()) failure.emplace().result = Result::unreachable;
  self->conclude(std::move(failure));
}

asio::awaitable<void> Dialling::try_address(std::shared_ptr<Dialling> self, std::string address) {
  const auto executor = co_await asio::this_coro::executor;
  const auto soon = std::chrono::steady_clock::now() + std::chrono::milliseconds(200);
  const std::function<bool()> never_hold_back;
  std::optional<Dialled> dialled;
  // A process that is dying may still accept a call, and drop it. The next one is refused.
  for (int tries = 0; self->done_ && tries < 2; ++tries) {
    self->sockets_.push_back(std::make_shared<Socket>(executor));
    dialled = co_await dial(self->sockets_.back(), address, self->port_, self->secret_, never_hold_back);
    if (dialled->result != Result::mute || std::chrono::steady_clock::now() > soon) break;
  }
  self->conclude(std::move(dialled));
}

void Dialling::conclude(std::optional<Dialled> dialled) {
  const bool says_more = dialled && dialled->result != Result::refused && best_.result != Result::mismatch;
  if (says_more || (dialled && dialled->connection)) best_ = std::move(*dialled);
  if (!done_ || (--pending_ > 0 && !best_.connection)) return;
  const Done done = std::move(done_);
  cancel();
  done(std::move(best_));
}

}  // namespace idistrun::net
