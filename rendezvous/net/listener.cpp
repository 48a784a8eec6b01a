#include "rendezvous/net/listener.hpp"

#include <fmt/format.h>

#include <boost/asio/ip/v6_only.hpp>

#include "rendezvous/net/address.hpp"

namespace idistrun::net {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

// Only a port that is in use there matters: a machine without IPv6 has nothing to guard.
error_code reserve_twin(Listener& listener, int stated_port) {
  error_code error;
  listener.twin.open(tcp::v6(), error);
  if (!error) listener.twin.bind({asio::ip::address_v6::loopback(), listener.acceptor.local_endpoint().port()}, error);
  return error == asio::error::address_in_use && stated_port != 0 ? error : error_code();
}

std::string explain(const error_code& error, int port) {
  if (error == asio::error::address_in_use) {
    return fmt::format(
        "port {0} is in use by another program; choose another with --master-port or --rdzv-endpoint, "
        "or find its holder with: ss -tanp 'sport = :{0}'",
        port);
  }
  const char* remedy = error == asio::error::access_denied    ? "; choose a port from 1024 up"
                       : error == asio::error::no_descriptors ? "; raise the limit on open files (ulimit -n)"
                                                              : "";
  return fmt::format("cannot listen on port {}: {}{}", port, error.message(), remedy);
}

}  // namespace

error_code listen_at(tcp::acceptor& acceptor, const tcp::endpoint& endpoint) {
  error_code error;
  acceptor.close(error);
  acceptor.open(endpoint.protocol(), error);
  if (!error) acceptor.set_option(tcp::acceptor::reuse_address(true), error);
  if (!error && endpoint.address().is_v6()) acceptor.set_option(asio::ip::v6_only(false), error);
  if (!error) acceptor.bind(endpoint, error);
  // The kernel lowers this to net.core.somaxconn.
  if (!error) acceptor.listen(65535, error);
  return error;
}

std::optional<Listener> try_listen(const asio::any_io_executor& executor, const std::string& address, int port) {
  Listener listener{tcp::acceptor(executor), asio::local::stream_protocol::socket(executor), tcp::socket(executor)};
  error_code error;
  if (port != 0) {
    listener.claim.open({}, error);
    if (!error) listener.claim.bind(fmt::format("{}idistrun/port/{}", '\0', port), error);
    if (error == asio::error::address_in_use) return std::nullopt;
  }

  const auto number = static_cast<asio::ip::port_type>(port);
  if (!address.empty()) {
    error = listen_at(listener.acceptor, {asio::ip::make_address(address), number});
  } else if (error = listen_at(listener.acceptor, {tcp::v6(), number}); error && error != asio::error::address_in_use) {
    error = listen_at(listener.acceptor, {tcp::v4(), number});
  }
  if (!error && address == loopback_address) error = reserve_twin(listener, port);
  if (error) throw RendezvousError(explain(error, port));
  return listener;
}

}  // namespace idistrun::net
