// Calls another launcher, up to the exchange of greetings.
#pragma once

#include <boost/asio/awaitable.hpp>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/net/framed_socket.hpp"

namespace idistrun::net {

struct Dialled {
  enum class Result { greeted, refused, silent, unreachable, mute, stranger, other_job, mismatch };

  Result result = Result::silent;
  std::string detail;  // for unreachable and the last two
  std::optional<Greeted> connection;
};

// Empty if it does not resolve.
boost::asio::awaitable<std::vector<std::string>> resolve(std::string host);

// Closing `socket` cancels it. `hold_back` is asked once connected, and makes it mute.
boost::asio::awaitable<Dialled> dial(std::shared_ptr<Socket> socket, std::string address, int port, Secret secret,
                                     std::function<bool()> hold_back);

// Tries every address of a comma list of hosts at once. It is refused only if all of them refuse.
class Dialling {
 public:
  using Done = std::function<void(Dialled dialled)>;

  // `done` is called once, from the event loop, unless it is cancelled first.
  static std::shared_ptr<Dialling> start(const boost::asio::any_io_executor& executor, const std::string& hosts,
                                         int port, const Secret& secret, Done done);
  void cancel();

 private:
  static boost::asio::awaitable<void> try_host(std::shared_ptr<Dialling> self, std::string host);
  static boost::asio::awaitable<void> try_address(std::shared_ptr<Dialling> self, std::string address);
  void conclude(std::optional<Dialled> dialled);

  int port_ = 0;
  Secret secret_;
  Done done_;
  std::vector<std::shared_ptr<Socket>> sockets_;
  int pending_ = 0;
  Dialled best_{Dialled::Result::refused};
};

}  // namespace idistrun::net
