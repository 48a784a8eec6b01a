// Takes the job's port, and tells a rival launcher on this machine from an unrelated program.
#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <optional>
#include <stdexcept>
#include <string>

namespace idistrun::net {

// The nodes cannot meet, and trying again would not help.
struct RendezvousError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Listener {
  boost::asio::ip::tcp::acceptor acceptor;

  // An abstract socket named after the port, which the kernel scopes as it does the port. Whoever binds it may take
  // the port; if the port is then in use, no launcher has it. So we never have to talk to a stranger to find out.
  boost::asio::local::stream_protocol::socket claim;

  // The same port on ::1, bound and refusing. Clients of "localhost" try that first, and no other user may be there.
  boost::asio::ip::tcp::socket twin;
};

// Closes `acceptor` first. An IPv6 endpoint serves IPv4 too.
boost::system::error_code listen_at(boost::asio::ip::tcp::acceptor& acceptor,
                                    const boost::asio::ip::tcp::endpoint& endpoint);

// Listens on `address`, or on every address of both families if it is empty. Port 0 picks a free one.
// Returns nothing if another launcher has the port, and throws RendezvousError for any other failure.
std::optional<Listener> try_listen(const boost::asio::any_io_executor& executor, const std::string& address, int port);

}  // namespace idistrun::net
