// The agent's end of its sockets to a fork server, and to the processes that this has forked. The other end is in
// the Python beside this file. Both are the same version, so the protocol may change freely.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "launcher/process/descriptor.hpp"
#include "launcher/process/spawn.hpp"
#include "runtime/base/unix_socket.hpp"

namespace idistrun::preload {

// Both of its ends read and write, and messages keep their bounds.
process::Pipe open_fork_socket();

// Does not wait.
std::optional<idist::unix_socket::Received> receive_message(int socket);

// A child of ours that the server has forked, and that waits to be told which worker it is. It exits if `socket`
// closes.
struct IdleFork {
  pid_t pid = 0;
  process::Descriptor socket;
};

// Does to the idle fork what spawn() does to a new process, and has it print `out` and `err` first. `command.arguments`
// are the script's own, and `command.environment` is set on top of the server's. Returns what went wrong, or nothing.
std::optional<std::string> make_worker(const IdleFork& idle, const process::Command& command, const std::string& out,
                                       const std::string& err, std::chrono::milliseconds timeout);

}  // namespace idistrun::preload
