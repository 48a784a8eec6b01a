// Starts a worker: the leader of a new session, with three descriptors or four, that the kernel kills if we die.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <string>
#include <system_error>
#include <vector>

namespace idistrun::process {

struct Command {
  std::string executable;
  std::vector<std::string> arguments;    // the first is the program's name
  std::vector<std::string> environment;  // each NAME=VALUE
  int input = -1;
  int output = -1;
  int error = -1;
  int fourth = -1;        // if there is one
  std::vector<int> cpus;  // empty to inherit ours
  rlimit open_files{};
};

// The program is at fault, and not the launcher.
struct ExecError : std::system_error {
  using std::system_error::system_error;
};

// Raises our limit on open files as far as it goes. Returns the old one, for workers: select() breaks above 1024.
// Also grows the kernel's table to `expected` of them: once there are threads, each doubling stalls for milliseconds.
rlimit raise_open_file_limit(int expected = 0);

// Only from a thread that lasts as long as we do, since the kernel's kill follows the thread that forked. Throws
// std::system_error.
pid_t spawn(const Command& command);

// Names the limit to raise, where the error comes from one.
std::string explain_shortage(const std::error_code& error);
std::string explain(const std::exception& error);

}  // namespace idistrun::process
