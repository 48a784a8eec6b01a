// The ssh and srun commands that start a launcher on a node, and what their failures mean.
// No command holds an argument, a variable or the secret: those follow on stdin.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "launcher/job/remote_spec.hpp"

namespace idistrun::control {

// The first argument of a launcher that takes its request from stdin. With the second, it removes its own file.
inline constexpr std::string_view serve_flag = "--serve-request";
inline constexpr std::string_view is_copy = "copy";

// Lines on stdout before the request, among whatever the host's login scripts print.
inline constexpr std::string_view wants_binary = "idistrun-wants-binary";
inline constexpr std::string_view is_ready = "idistrun-is-ready";  // then the host's name, and SSH_CONNECTION

// The remote launcher's own program.
struct Binary {
  std::string path;
  std::string content;
  std::string version;   // as --version prints it
  std::string platform;  // as `uname -sm` does
};

// A script that starts this very binary, and asks for it if the host lacks it. It first reads a line with the path.
std::string bootstrap_script(const Binary& binary);

std::vector<std::string> ssh_command(const job::RemoteSpec& spec, const config::Host& host, const std::string& script);

// A node that lacks the binary writes `if_missing` to stderr. srun would only let the others wait for it.
std::vector<std::string> srun_command(const job::RemoteSpec& spec, const std::string& binary_path,
                                      const std::string& if_missing);

// The part of srun's request that is not on its command line.
cli::Environment srun_variables(const job::RemoteSpec& spec);

// Ours with those added, and without the variables that would give our srun the tasks of sbatch, or change its output.
cli::Environment srun_environment(const job::RemoteSpec& spec);

// The cause and the remedy, from what ssh wrote to stderr before it exited with `code`.
std::string explain_ssh(const job::RemoteSpec& spec, const config::Host& host, int code, std::string_view errors);

// What a launcher says of its host in its `is_ready` line.
struct RemoteFacts {
  std::string hostname;
  std::string control_address;  // both empty unless it was reached through ssh
  std::string own_address;
};
RemoteFacts parse_facts(std::string_view rest_of_line);

// How the node at `from` may reach the one at `to`, best first: the address that ssh used, then the names.
std::vector<std::string> addresses_of(const job::RemoteSpec::Node& listed, const RemoteFacts& to,
                                      const RemoteFacts& from);

}  // namespace idistrun::control
