// Abstract Unix sockets, which leave no file behind. Anyone can take or call such a name, so both ends ask the kernel
// who the other is.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/process/descriptor.hpp"

namespace idistrun::process {

// Both give a descriptor that does not block. The first throws std::system_error; the second gives none.
Descriptor listen_locally(const std::string& name);
Descriptor call_locally(const std::string& name);

// The pid at the other end, if that runs as our own user. It is 0 for a process outside our PID namespace.
std::optional<pid_t> own_peer(int socket);

// The names with that prefix at which some process listens.
std::vector<std::string> local_listeners(std::string_view prefix);

struct Parcel {
  std::string text;  // empty if the socket is closed
  Descriptor attached;
};

// Reads up to `limit` bytes, with the descriptor that was sent along. Nothing if none have come yet.
std::optional<Parcel> receive_parcel(int socket, std::size_t limit);

}  // namespace idistrun::process
