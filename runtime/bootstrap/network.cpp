#include "runtime/bootstrap/network.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <idist/context.hpp>
#include <idist/error.hpp>
#include <memory>
#include <sstream>
#include <vector>

#include "runtime/base/variables.hpp"

namespace idist::detail {
namespace {

struct Address {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  Address() = default;
  explicit Address(const sockaddr* address)
      : length(address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6)) {
    std::memcpy(&storage, address, length);
  }

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }
  std::string text() {
    std::array<char, NI_MAXHOST> host{};
    ::getnameinfo(get(), length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
    return host.data();
  }
};

std::vector<Address> resolve(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, ::freeaddrinfo);
  std::vector<Address> addresses;
  for (const addrinfo* entry = first; entry; entry = entry->ai_next) addresses.emplace_back(entry->ai_addr);
  return addresses;
}

// Connecting a datagram socket picks the route and sends nothing.
std::optional<std::string> outward_address_towards(const std::string& host) {
  constexpr int any_port = 9;
  for (Address& remote : resolve(host, any_port)) {
    const Descriptor probe(::socket(remote.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
    Address local;
    if (::connect(probe.get(), remote.get(), remote.length) == 0 &&
        ::getsockname(probe.get(), local.get(), &local.length) == 0 && !is_loopback(local.text())) {
      return local.text();
    }
  }
  return std::nullopt;
}

// IPv4 if there is any.
std::optional<std::string> first_interface_address() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return std::nullopt;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
      if (!entry->ifa_addr || entry->ifa_addr->sa_family != family) continue;
      if ((entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING) continue;
      if (std::string text = Address(entry->ifa_addr).text(); !text.starts_with("fe80:")) return text;
    }
  }
  return std::nullopt;
}

}  // namespace

std::string outward_address() {
  if (auto address = outward_address_towards(hostname())) return *address;
  return first_interface_address().value_or(loopback_address);
}

Network choose_network(bool is_one_node, const std::optional<std::string>& master) {
  Network network;
  const char* variable = variables::gloo_interface;
  if (!environment_variable(variable)) variable = "HOROVOD_GLOO_IFACE";
  std::istringstream list(environment_variable(variable).value_or(""));
  for (std::string name; std::getline(list, name, ',');) {
    if (::if_nametoindex(name.c_str()) == 0) {
      throw Error(std::string(variable) + " names '" + name + "', which is no network interface of " + hostname());
    }
    network.interfaces.push_back(name);
  }
  if (!network.interfaces.empty()) return network;
  if (is_one_node || (master && is_loopback(*master))) return {.interfaces = {"lo"}};
  const auto towards_master = master ? outward_address_towards(*master) : std::nullopt;
  return {.address = towards_master ? *towards_master : outward_address()};
}

Descriptor listen_at(Endpoint& endpoint) {
  std::vector<std::string> candidates = {"::", "0.0.0.0"};
  if (is_loopback(endpoint.host)) candidates = {without_localhost(endpoint.host)};
  int problem = EADDRNOTAVAIL;
  for (const std::string& candidate : candidates) {
    for (Address& address : resolve(candidate, endpoint.port)) {
      Descriptor listener(::socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
      const int on = 1;
      const int off = 0;
      ::setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
      ::setsockopt(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
      if (::bind(listener.get(), address.get(), address.length) == 0 && ::listen(listener.get(), SOMAXCONN) == 0 &&
          ::getsockname(listener.get(), address.get(), &address.length) == 0) {
        // Both families keep the port in the same place.
        endpoint.port = ntohs(reinterpret_cast<const sockaddr_in*>(address.get())->sin_port);
        return listener;
      }
      problem = errno;
    }
  }
  throw Error("rank 0 cannot listen at " + endpoint.text() + ": " + std::strerror(problem) +
              "; choose another port, and check that only one process is rank 0");
}

std::string converse(const Endpoint& endpoint, const std::string& request, std::size_t limit,
                     std::chrono::seconds timeout) {
  int problem = EHOSTUNREACH;
  for (Address& address : resolve(endpoint.host, endpoint.port)) {
    const Descriptor connection(::socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
    const timeval wait{.tv_sec = timeout.count()};
    ::setsockopt(connection.get(), SOL_SOCKET, SO_SNDTIMEO, &wait, sizeof wait);
    ::setsockopt(connection.get(), SOL_SOCKET, SO_RCVTIMEO, &wait, sizeof wait);
    if (::connect(connection.get(), address.get(), address.length) == 0 &&
        ::send(connection.get(), request.data(), request.size(), MSG_NOSIGNAL) == std::ssize(request)) {
      std::string reply(limit, '\0');
      const ssize_t length = ::recv(connection.get(), reply.data(), reply.size(), MSG_WAITALL);
      if (length >= 0) return reply.substr(0, length);
    }
    problem = errno;
  }
  throw CommunicationError("cannot reach " + endpoint.text() + ": " + std::strerror(problem));
}

}  // namespace idist::detail
