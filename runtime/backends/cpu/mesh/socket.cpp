#include "runtime/backends/cpu/mesh/socket.hpp"

#include <fcntl.h>
#include <ifaddrs.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

namespace idist::detail::shm {
namespace {

struct OpenSockets {
  std::mutex mutex;
  std::set<int> numbers;
  // In a child it takes the place of each socket, so that no number is free for the wrong owner to close.
  Descriptor stand_in{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"};
};

// Never destroyed, since a group may end in an exit handler.
OpenSockets& open_sockets() {
  static OpenSockets& sockets = *new OpenSockets;
  const auto in_child = [] {
    for (const int number : sockets.numbers) ::dup3(sockets.stand_in.get(), number, O_CLOEXEC);
    sockets.mutex.unlock();
  };
  [[maybe_unused]] static const int registered =
      ::pthread_atfork([] { sockets.mutex.lock(); }, [] { sockets.mutex.unlock(); }, in_child);
  return sockets;
}

void add_address(std::vector<TcpAddress>& addresses, const sockaddr* address) {
  if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) return;
  TcpAddress copy;
  std::memcpy(&copy.ipv6, address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
  // The scope of a link-local address means nothing on another node.
  if (copy.ipv6.sin6_scope_id == 0) addresses.push_back(copy);
}

std::vector<TcpAddress> addresses_of_interface(const std::string& name) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  std::vector<TcpAddress> addresses;
  for (const ifaddrs* entry = first; entry; entry = entry->ifa_next) {
    if (entry->ifa_name == name) add_address(addresses, entry->ifa_addr);
  }
  return addresses;
}

std::vector<TcpAddress> addresses_of_host(const std::string& name) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (::getaddrinfo(name.c_str(), nullptr, &hints, &first) != 0) return {};
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, ::freeaddrinfo);
  std::vector<TcpAddress> addresses;
  for (const addrinfo* entry = first; entry; entry = entry->ai_next) add_address(addresses, entry->ai_addr);
  return addresses;
}

// A connection that a listener accepts has the listener's options.
Socket open_tcp(const TcpAddress& address) {
  Socket socket(
      [&] { return Descriptor(::socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)); });
  const int on = 1;
  if (socket) ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return socket;
}

}  // namespace

Socket::Socket(const std::function<Descriptor()>& open) {
  const std::lock_guard lock(open_sockets().mutex);
  descriptor_ = open();
  if (descriptor_) open_sockets().numbers.insert(get());
}

Socket::~Socket() {
  if (!descriptor_) return;
  const std::lock_guard lock(open_sockets().mutex);
  open_sockets().numbers.erase(get());
  descriptor_ = Descriptor();
}

std::string TcpAddress::text() const {
  std::array<char, NI_MAXHOST> host{};
  ::getnameinfo(&any, sizeof ipv6, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  // Both families keep the port in the same place.
  return host.data() + (" port " + std::to_string(ntohs(ipv6.sin6_port)));
}

std::pair<Socket, TcpAddress> listen_on(const Network& network, int turn) {
  const bool is_named = !network.interfaces.empty();
  const std::string& name = is_named ? network.interfaces[turn % network.interfaces.size()] : network.address;
  int problem = EADDRNOTAVAIL;
  for (TcpAddress address : is_named ? addresses_of_interface(name) : addresses_of_host(name)) {
    Socket listener = open_tcp(address);
    socklen_t length = sizeof address;
    if (listener && ::bind(listener.get(), &address.any, length) == 0 && ::listen(listener.get(), SOMAXCONN) == 0 &&
        ::getsockname(listener.get(), &address.any, &length) == 0) {
      return {std::move(listener), address};
    }
    problem = errno;
  }
  throw std::system_error(problem, std::generic_category(),
                          "set GLOO_SOCKET_IFNAME to another interface than that of '" + name + "'");
}

Socket dial(const TcpAddress& address) {
  Socket socket = open_tcp(address);
  if (socket && ::connect(socket.get(), &address.any, sizeof address) != 0 && errno != EINPROGRESS) return {};
  return socket;
}

// BBR paces a connection by the rate that it has seen, which in a cluster halves the speed of sudden large transfers.
// Over a long distance it is left alone. Reno is the one algorithm that Linux always allows.
void avoid_pacing(const Socket& socket) {
  constexpr unsigned nearby_microseconds = 1000;
  std::array<char, 16> name{};
  tcp_info facts{};
  socklen_t name_size = name.size() - 1;
  socklen_t facts_size = sizeof facts;
  ::getsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), &name_size);
  ::getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &facts, &facts_size);
  if (std::string_view(name.data()).starts_with("bbr") && facts.tcpi_min_rtt < nearby_microseconds) {
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, "reno", sizeof "reno");
  }
}

Socket accept_from(const Socket& listener) {
  return Socket([&] { return Descriptor(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)); });
}

}  // namespace idist::detail::shm
