// Pipes, terminals and files as descriptors. All are close-on-exec, and all that make one throw std::system_error.
#pragma once

#include <string>
#include <vector>

#include "runtime/base/descriptor.hpp"

namespace idistrun::process {

using idist::Descriptor;

struct Pipe {
  Descriptor read_end;
  Descriptor write_end;
};

Pipe open_pipe();

// Both of its ends read and write. `type` is such as SOCK_STREAM.
Pipe open_socket_pair(int type);

// A pipe that looks like a terminal to its writer, and passes bytes unchanged. A plain pipe if the system
// has no terminal to spare.
Pipe open_terminal_pipe();
void set_window_size(int terminal, int rows, int columns);

// Whether somebody may be at the other end, as opposed to a file or /dev/null.
bool is_interactive(int descriptor);

Descriptor open_null();
void set_non_blocking(int descriptor);

// Else the first descriptors that we open would be taken for stdin, stdout and stderr.
void ensure_standard_descriptors();

// Those beyond the standard ones. Only right before this process has opened a socket of Asio's, which looks the same.
std::vector<int> inherited_descriptors();

// At most `limit` bytes.
std::string read_file(const std::string& path, std::size_t limit);

// The same for a file that may be absent, or may be a pipe that nobody writes: empty instead of an error or a wait.
std::string peek_file(const std::string& path, std::size_t limit = 65536);

std::string read_to_end(int descriptor, std::size_t limit);

}  // namespace idistrun::process
