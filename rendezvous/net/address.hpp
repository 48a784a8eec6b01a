// What this machine knows about addresses without asking a name server. Addresses are literals, in text.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/base/loopback.hpp"

namespace idistrun::net {

using idist::is_loopback;
using idist::loopback_address;
using idist::means_localhost;
using idist::without_localhost;

// The interface that holds `address`, if this machine has it.
std::optional<std::string> interface_of(const std::string& address);

// Up to eight at which other machines may reach this one, IPv4 first.
std::vector<std::string> own_addresses();

// Whether `address` lies in `network`, which is such as 10.0.0.0/8, fd00::/8 or a single address.
bool is_within(const std::string& address, const std::string& network);

// "host:port", with an IPv6 address in brackets.
std::string join_host_port(const std::string& host, int port);

}  // namespace idistrun::net
