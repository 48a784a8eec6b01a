// -H and --hostfile. No name that comes out of here can be taken for an option or for shell text.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/cli/settings.hpp"

namespace idistrun::config {

inline constexpr int node_limit = 65536;
inline constexpr int workers_per_node_limit = 4096;
inline constexpr int job_worker_limit = 1 << 20;  // as in rendezvous/protocol/messages.hpp

// The job is larger than docs/reference/limits.md allows.
struct LimitError : cli::UsageError {
  using UsageError::UsageError;
};

struct Host {
  std::string name;
  std::string user;          // empty to leave it to ssh
  std::optional<int> slots;  // not set for a bare name that is given once

  bool operator==(const Host&) const = default;
};

bool is_address(int family, const std::string& text);
bool is_ipv6(const std::string& text);

// A name or an address, IPv6 without brackets.
bool is_host(const std::string& text);

// A host that comes again keeps its first position, and its slots add up.
std::vector<Host> parse_hosts(const std::vector<cli::Setting>& lists);
std::vector<Host> parse_host_file(std::string_view bytes, const std::string& path);

// What a discovery script prints: a host file that may be empty, and in which a line that comes again counts once.
std::vector<Host> parse_discovered_hosts(std::string_view bytes);

}  // namespace idistrun::config
