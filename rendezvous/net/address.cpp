#include "rendezvous/net/address.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <vector>

namespace idistrun::net {
namespace {

using Bytes = std::vector<unsigned char>;

template <class Address>
Bytes bytes_of(const Address& address) {
  const auto* first = reinterpret_cast<const unsigned char*>(&address);
  return {first, first + sizeof address};
}

// Empty if it is no address. Drops a zone or a prefix length.
Bytes parse(const std::string& text) {
  const std::string address = text.substr(0, text.find_first_of("%/"));
  if (in_addr v4{}; inet_pton(AF_INET, address.c_str(), &v4) == 1) return bytes_of(v4);
  if (in6_addr v6{}; inet_pton(AF_INET6, address.c_str(), &v6) == 1) return bytes_of(v6);
  return {};
}

Bytes parse(const sockaddr* address) {
  if (address && address->sa_family == AF_INET) {
    return bytes_of(reinterpret_cast<const sockaddr_in*>(address)->sin_addr);
  }
  if (address && address->sa_family == AF_INET6) {
    return bytes_of(reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
  }
  return {};
}

}  // namespace

std::optional<std::string> interface_of(const std::string& address) {
  const Bytes wanted = parse(is_within(address, "127.0.0.0/8") ? loopback_address : address);
  ifaddrs* list = nullptr;
  if (wanted.empty() || getifaddrs(&list) != 0) return std::nullopt;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  for (const ifaddrs* entry = list; entry; entry = entry->ifa_next) {
    if (parse(entry->ifa_addr) == wanted) return entry->ifa_name;
  }
  return std::nullopt;
}

std::vector<std::string> own_addresses() {
  constexpr std::size_t limit = 8;
  std::vector<std::string> addresses;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return addresses;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = list; entry && addresses.size() < limit; entry = entry->ifa_next) {
      if (!entry->ifa_addr || entry->ifa_addr->sa_family != family || !(entry->ifa_flags & IFF_RUNNING)) continue;
      std::array<char, INET6_ADDRSTRLEN> text{};
      inet_ntop(family, parse(entry->ifa_addr).data(), text.data(), text.size());
      if (!is_loopback(text.data()) && !is_within(text.data(), "fe80::/10")) addresses.emplace_back(text.data());
    }
  }
  return addresses;
}

bool is_within(const std::string& address, const std::string& network) {
  const Bytes bytes = parse(address), prefix = parse(network);
  if (bytes.empty() || bytes.size() != prefix.size()) return false;
  std::size_t bits = bytes.size() * 8;
  if (const auto slash = network.find('/'); slash != std::string::npos) {
    bits = std::min<std::size_t>(bits, std::strtoul(&network[slash + 1], nullptr, 10));
  }
  for (std::size_t bit = 0; bit < bits; ++bit) {
    if ((bytes[bit / 8] ^ prefix[bit / 8]) & (0x80 >> bit % 8)) return false;
  }
  return true;
}

std::string join_host_port(const std::string& host, int port) {
  return (host.find(':') == std::string::npos ? host : "[" + host + "]") + ":" + std::to_string(port);
}

}  // namespace idistrun::net
