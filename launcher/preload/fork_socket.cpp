#include "launcher/preload/fork_socket.hpp"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include "runtime/base/unix_socket.hpp"

namespace idistrun::preload {
namespace {

constexpr std::size_t message_limit = 1024;

// A count on a line of its own, and then for each field its size on a line and its bytes.
std::string encode_fields(const std::vector<std::string>& fields) {
  std::string text = std::to_string(fields.size()) + "\n";
  for (const std::string& field : fields) text.append(std::to_string(field.size())).append("\n").append(field);
  return text;
}

// In a file, since a command can be larger than any socket's buffer.
process::Descriptor write_request(const process::Command& command, const std::string& out, const std::string& err) {
  std::vector<std::string> cpus;
  cpus.reserve(command.cpus.size());
  for (const int cpu : command.cpus) cpus.push_back(std::to_string(cpu));
  const std::string text = encode_fields(command.arguments) + encode_fields(command.environment) + encode_fields(cpus) +
                           encode_fields({out, err});
  process::Descriptor request(memfd_create("idistrun-request", MFD_CLOEXEC), "memfd_create");
  if (pwrite(request.get(), text.data(), text.size(), 0) != std::ssize(text)) {
    throw std::system_error(ENOMEM, std::generic_category(), "write");
  }
  return request;
}

}  // namespace

process::Pipe open_fork_socket() {
  std::array<int, 2> ends{-1, -1};
  socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data());
  return {{ends[0], "socketpair"}, {ends[1], "socketpair"}};
}

std::optional<idist::unix_socket::Received> receive_message(int socket) {
  return idist::unix_socket::receive(socket, message_limit);
}

std::optional<std::string> make_worker(const IdleFork& idle, const process::Command& command, const std::string& out,
                                       const std::string& err, std::chrono::milliseconds timeout) {
  const process::Descriptor request = write_request(command, out, err);
  std::vector attached{request.get(), command.input, command.output, command.error};
  if (command.fourth >= 0) attached.push_back(command.fourth);
  if (!idist::unix_socket::send(idle.socket.get(), "O", attached)) return "a forked process has died";
  pollfd answer{.fd = idle.socket.get(), .events = POLLIN};
  while (poll(&answer, 1, static_cast<int>(timeout.count())) < 0 && errno == EINTR) {
  }
  const auto message = receive_message(idle.socket.get());
  if (!message) {
    // Its socket is open, so the pid is still its own.
    kill(idle.pid, SIGKILL);
    return "a forked process does not answer";
  }
  if (message->text == "R") return std::nullopt;
  return message->text.empty() ? "a forked process has died" : message->text.substr(1);
}

}  // namespace idistrun::preload
