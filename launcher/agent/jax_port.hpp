// The port at which rank 0 of a JAX job will listen. It is bound and never listened on, so that the kernel gives it to
// nobody else while the workers start, and JAX can still bind it.
#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/v6_only.hpp>

namespace idistrun::agent {

class JaxPort {
 public:
  explicit JaxPort(const boost::asio::any_io_executor& executor) : socket_(executor) {}

  // The new one is taken before the old one is given up, so they differ.
  void renew() {
    using boost::asio::ip::tcp;
    tcp::socket fresh(socket_.get_executor());
    boost::system::error_code error;
    for (const tcp family : {tcp::v6(), tcp::v4()}) {
      fresh.close(error);
      fresh.open(family, error);
      if (!error && family == tcp::v6()) fresh.set_option(boost::asio::ip::v6_only(false), error);
      if (!error) fresh.bind({family, 0}, error);
      // Not before, or the kernel could choose a port that another such socket has.
      if (!error) fresh.set_option(tcp::socket::reuse_address(true), error);
      if (!error) break;
    }
    socket_ = std::move(fresh);
  }

  // 0 if none was to be had, which only a JAX worker minds.
  int number() const {
    boost::system::error_code ignored;
    return socket_.local_endpoint(ignored).port();
  }

  void release() {
    boost::system::error_code ignored;
    socket_.close(ignored);
  }

 private:
  boost::asio::ip::tcp::socket socket_;
};

}  // namespace idistrun::agent
