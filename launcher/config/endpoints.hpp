// The syntax of --rdzv-endpoint and --rdzv-conf. Throws UsageError.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/cli/settings.hpp"

namespace idistrun::config {

inline constexpr int highest_port = 65535;
inline constexpr std::size_t endpoint_limit = 64;

struct HostPort {
  std::string host;
  std::optional<cli::Setting> port;
};

// Without an IPv6 address's brackets.
std::string checked_host(const cli::Setting& setting, std::string_view text);

// `text` is one HOST[:PORT] of `setting`.
HostPort parse_endpoint(const cli::Setting& setting, std::string_view text);

// At least one, and at most endpoint_limit.
std::vector<std::string> endpoint_texts(const cli::Setting& setting);

using Conf = std::map<std::string, cli::Setting>;
Conf parse_conf(const cli::Settings& settings);

}  // namespace idistrun::config
