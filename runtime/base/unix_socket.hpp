// Abstract Unix sockets, which leave no file behind, and the passing of descriptors over them. Nothing here blocks.
// Anyone can take or call such a name, so both ends must ask the kernel who the other is.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstddef>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/descriptor.hpp"

namespace idist::unix_socket {

// `attach` is bind or connect. This and the next two give an empty Descriptor and errno if they fail.
inline Descriptor open_at(std::string_view name, int (*attach)(int, const sockaddr*, socklen_t)) {
  Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length =
      offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  if (!socket || attach(socket.get(), reinterpret_cast<sockaddr*>(&address), length) != 0) return {};
  return socket;
}

inline Descriptor connect(std::string_view name) { return open_at(name, ::connect); }

inline Descriptor listen(std::string_view name) {
  constexpr int backlog = 8192;  // the kernel lowers it to net.core.somaxconn
  Descriptor listener = open_at(name, ::bind);
  if (!listener || ::listen(listener.get(), backlog) != 0) return {};
  return listener;
}

// The pid at the other end, if that runs as our own user. It is 0 for a process outside our PID namespace.
inline std::optional<pid_t> own_peer(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.uid != ::geteuid()) return std::nullopt;
  return peer.pid;
}

// Sends copies of `attached` along with `text`, which must not be empty.
inline bool send(int socket, std::string_view text, const std::vector<int>& attached = {}) {
  iovec data{const_cast<char*>(text.data()), text.size()};
  msghdr header{.msg_iov = &data, .msg_iovlen = 1};
  const std::size_t bytes = attached.size() * sizeof(int);
  std::vector<char> control(CMSG_SPACE(bytes));
  if (!attached.empty()) {
    const cmsghdr rights{.cmsg_len = CMSG_LEN(bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(control.data(), &rights, sizeof rights);
    std::memcpy(control.data() + CMSG_LEN(0), attached.data(), bytes);
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  return ::sendmsg(socket, &header, MSG_NOSIGNAL | MSG_DONTWAIT) == std::ssize(text);
}

struct Received {
  std::string text;     // empty if the socket is closed
  Descriptor attached;  // empty if none was sent, or if this process has no room for another
};

// Reads up to `limit` bytes. Nothing if none have come yet.
inline std::optional<Received> receive(int socket, std::size_t limit) {
  Received received{.text = std::string(limit, '\0')};
  iovec data{received.text.data(), limit};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  // With room for no more than one descriptor, so that the kernel closes any others.
  msghdr message{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = CMSG_LEN(sizeof(int))};
  const ssize_t size = ::recvmsg(socket, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  if (size < 0 && errno == EAGAIN) return std::nullopt;
  if (size <= 0) return Received();
  received.text.resize(size);
  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof(int))) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(header), sizeof number);
    received.attached = Descriptor(number);
  }
  return received;
}

}  // namespace idist::unix_socket
