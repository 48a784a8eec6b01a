#include "rendezvous/net/socket_owner.hpp"

#include <fmt/format.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string>

#include "rendezvous/net/address.hpp"

namespace idistrun::net {
namespace {

namespace ip = boost::asio::ip;
using Words = std::array<std::uint32_t, 4>;

Words words_of(const ip::address& address) {
  Words words{};
  const auto copy = [&](const auto& bytes) { std::memcpy(words.data(), bytes.data(), bytes.size()); };
  address.is_v4() ? copy(address.to_v4().to_bytes()) : copy(address.to_v6().to_bytes());
  return words;
}

struct DiagReply {
  nlmsghdr header;
  union {
    inet_diag_msg socket;
    int status;
  };
};

// sock_diag(7) finds one socket by its hash, however many there are. The kernel has answered when send returns.
DiagReply ask_kernel(const inet_diag_req_v2& body, int flags) {
  static const int netlink = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{{sizeof request, SOCK_DIAG_BY_FAMILY, static_cast<std::uint16_t>(NLM_F_REQUEST | flags)}, body};
  DiagReply reply{};
  if (send(netlink, &request, sizeof request, 0) > 0) recv(netlink, &reply, sizeof reply, MSG_DONTWAIT);
  return reply;
}

// The kernel says ENOENT of an unknown socket and of a missing tcp_diag alike. A list of no states tells them apart.
bool has_sock_diag() {
  const DiagReply reply = ask_kernel({.sdiag_family = AF_INET, .sdiag_protocol = IPPROTO_TCP}, NLM_F_DUMP);
  return reply.header.nlmsg_type == NLMSG_DONE && reply.status == 0;
}

std::uint64_t owners_inode_by_sock_diag(const Ends& ends) {
  const ip::address from = ends.from.address();
  inet_diag_req_v2 request{.sdiag_family = static_cast<std::uint8_t>(ends.from.protocol().family()),
                           .sdiag_protocol = IPPROTO_TCP,
                           .id = {.idiag_sport = htons(ends.from.port()),
                                  .idiag_dport = htons(ends.to.port()),
                                  .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}};
  std::memcpy(request.id.idiag_src, words_of(from).data(), sizeof(Words));
  std::memcpy(request.id.idiag_dst, words_of(ends.to.address()).data(), sizeof(Words));
  if (from.is_v6() && from.to_v6().is_link_local()) {
    request.id.idiag_if = if_nametoindex(interface_of(from.to_string()).value_or("").c_str());
  }
  const DiagReply reply = ask_kernel(request, 0);
  // With no such connection, the answer may be about a listener on its port. One that the store has closed no
  // longer keeps another from having its ends.
  const bool is_open = reply.socket.idiag_state != TCP_LISTEN && reply.socket.idiag_state != TCP_CLOSE_WAIT;
  const bool is_owned =
      reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY && is_open && reply.socket.idiag_uid == geteuid();
  return is_owned ? reply.socket.idiag_inode : 0;
}

std::string as_listed(const ip::tcp::endpoint& endpoint, bool in_ipv6_table) {
  const ip::address address = endpoint.address();
  const Words words =
      words_of(in_ipv6_table && address.is_v4() ? ip::make_address_v6(ip::v4_mapped, address.to_v4()) : address);
  std::string text;
  for (std::size_t index = 0; index < (in_ipv6_table ? words.size() : 1); ++index) {
    text += fmt::format("{:08X}", words[index]);
  }
  return text + fmt::format(":{:04X}", endpoint.port());
}

std::uint64_t owners_inode_as_listed(const Ends& ends, bool in_ipv6_table) {
  const std::string wanted = as_listed(ends.from, in_ipv6_table) + " " + as_listed(ends.to, in_ipv6_table);
  std::ifstream table(in_ipv6_table ? "/proc/net/tcp6" : "/proc/net/tcp");
  for (std::string line; std::getline(table, line);) {
    const auto place = line.find(": " + wanted);
    if (place == std::string::npos) continue;
    std::istringstream columns(line.substr(place + 2 + wanted.size()));
    std::string state, queues, timer, retransmits, probes;
    uid_t user = 0;
    std::uint64_t inode = 0;
    columns >> state >> queues >> timer >> retransmits >> user >> probes >> inode;
    return state != "08" /* CLOSE_WAIT */ && user == geteuid() ? inode : 0;
  }
  return 0;
}

// 0 if there is none.
std::uint64_t owners_inode(const Ends& ends) {
  static const bool uses_sock_diag = has_sock_diag();
  if (ends.from.protocol() != ends.to.protocol()) return 0;
  if (uses_sock_diag) return owners_inode_by_sock_diag(ends);
  // Sandboxes such as gVisor have only the tables, which take longer the more sockets there are.
  const std::uint64_t inode = owners_inode_as_listed(ends, true);
  return inode == 0 && ends.from.address().is_v4() ? owners_inode_as_listed(ends, false) : inode;
}

}  // namespace

ip::tcp::endpoint unmapped(ip::tcp::endpoint endpoint) {
  if (const ip::address address = endpoint.address(); address.is_v6() && address.to_v6().is_v4_mapped()) {
    endpoint.address(ip::make_address_v4(ip::v4_mapped, address.to_v6()));
  }
  return endpoint;
}

std::optional<Ends> peers_ends(const ip::tcp::socket& socket) {
  boost::system::error_code remote_error, local_error;
  const Ends ends{unmapped(socket.remote_endpoint(remote_error)), unmapped(socket.local_endpoint(local_error))};
  return remote_error || local_error ? std::nullopt : std::optional(ends);
}

bool is_owners(const Ends& ends) { return owners_inode(ends) != 0; }

bool is_owners(const ip::tcp::socket& socket) { return owners_socket(socket).has_value(); }

std::optional<std::uint64_t> owners_socket(const ip::tcp::socket& socket) {
  const auto ends = peers_ends(socket);
  const std::uint64_t inode = ends ? owners_inode(*ends) : 0;
  return inode != 0 ? std::optional(inode) : std::nullopt;
}

}  // namespace idistrun::net
