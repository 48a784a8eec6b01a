// Finds the libpmix that a client runs with, so that its server is of the same release.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/cli/settings.hpp"

namespace idistrun::pmix {

struct Installation {
  std::vector<std::string> libraries;  // in the order in which to load them; none if the client has shown none
  cli::Environment environment;        // the helper's
};

// From the contents of a client's /proc/PID/maps and /proc/PID/environ.
Installation installation_in(std::string_view maps, std::string_view environment);

// Of the descendant that holds the socket with this inode.
Installation installation_behind(std::uint64_t socket);

}  // namespace idistrun::pmix
