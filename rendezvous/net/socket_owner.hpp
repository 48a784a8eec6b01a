// Asks the kernel whose a TCP socket of this machine is.
#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <cstdint>
#include <optional>

namespace idistrun::net {

// Takes an IPv4 address out of its IPv6 form.
boost::asio::ip::tcp::endpoint unmapped(boost::asio::ip::tcp::endpoint endpoint);

// A connection as its caller has it, unmapped.
struct Ends {
  boost::asio::ip::tcp::endpoint from;
  boost::asio::ip::tcp::endpoint to;
};

// How the other end has this connection, if nothing translates addresses on the way. Nothing if it has broken.
std::optional<Ends> peers_ends(const boost::asio::ip::tcp::socket& socket);

// Whether a process of this user holds that connection here. A closed socket is nobody's, though it may still send.
bool is_owners(const Ends& ends);

// The same for the other end of `socket`.
bool is_owners(const boost::asio::ip::tcp::socket& socket);
// That end's inode, if so.
std::optional<std::uint64_t> owners_socket(const boost::asio::ip::tcp::socket& socket);

}  // namespace idistrun::net
