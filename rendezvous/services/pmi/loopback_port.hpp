// A port at which the processes of this node's workers call.
#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <chrono>
#include <functional>
#include <system_error>
#include <utility>

namespace idistrun::services {

class LoopbackPort {
 public:
  using Socket = boost::asio::ip::tcp::socket;

  explicit LoopbackPort(const boost::asio::any_io_executor& executor) : acceptor_(executor), retry_(executor) {}

  // Returns its number. Throws std::system_error.
  int open() {
    boost::system::error_code error;
    acceptor_.open(boost::asio::ip::tcp::v4(), error);
    if (!error) acceptor_.bind({boost::asio::ip::address_v4::loopback(), 0}, error);
    if (!error) acceptor_.listen(boost::asio::socket_base::max_listen_connections, error);
    if (error) throw std::system_error(error.value(), std::generic_category(), "listen");
    return acceptor_.local_endpoint().port();
  }

  // Until it is closed. `take` must keep this port alive.
  void accept(const std::function<void(Socket)>& take) {
    if (!is_open()) return;
    acceptor_.async_accept([this, take](boost::system::error_code error, Socket caller) {
      if (!is_open()) return;
      if (error) {
        retry_.expires_after(std::chrono::seconds(1));
        return retry_.async_wait([this, take](boost::system::error_code /*error*/) { accept(take); });
      }
      accept(take);
      take(std::move(caller));
    });
  }

  void close() {
    boost::system::error_code ignored;
    acceptor_.close(ignored);
  }

  bool is_open() const { return acceptor_.is_open(); }
  boost::asio::any_io_executor get_executor() { return acceptor_.get_executor(); }

 private:
  boost::asio::ip::tcp::acceptor acceptor_;
  boost::asio::steady_timer retry_;
};

}  // namespace idistrun::services
