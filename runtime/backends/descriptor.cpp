#include "runtime/backends/descriptor.hpp"

#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>

namespace idist::detail {
namespace {

Descriptor local_socket(std::string_view name, int (*attach)(int, const sockaddr*, socklen_t)) {
  Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length =
      offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  if (!socket || attach(socket.get(), reinterpret_cast<sockaddr*>(&address), length) != 0) return Descriptor();
  return socket;
}

struct Envelope {
  Envelope(void* bytes, std::size_t count) : data{bytes, count} {}
  Envelope(const Envelope&) = delete;

  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

}  // namespace

Descriptor listen_locally(std::string_view name) {
  Descriptor listener = local_socket(name, ::bind);
  if (!listener || ::listen(listener.get(), SOMAXCONN) != 0) return Descriptor();
  return listener;
}

Descriptor call_locally(std::string_view name) { return local_socket(name, ::connect); }

std::optional<ucred> peer_of(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? std::optional(peer) : std::nullopt;
}

bool send_descriptor(int socket, int passed, std::string_view bytes) {
  Envelope envelope(const_cast<char*>(bytes.data()), bytes.size());
  cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  header->cmsg_len = CMSG_LEN(sizeof passed);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &passed, sizeof passed);
  return ::sendmsg(socket, &envelope.message, MSG_NOSIGNAL) == std::ssize(bytes);
}

Descriptor receive_descriptor(int socket, void* bytes, std::size_t count) {
  Envelope envelope(bytes, count);
  const ssize_t received = ::recvmsg(socket, &envelope.message, MSG_CMSG_CLOEXEC);
  if (received < 0) return Descriptor();
  const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  int number = -1;
  if (header && header->cmsg_type == SCM_RIGHTS) std::memcpy(&number, CMSG_DATA(header), sizeof number);
  Descriptor passed(number);
  if (passed && std::cmp_equal(received, count)) return passed;
  errno = (envelope.message.msg_flags & MSG_CTRUNC) != 0 ? EMFILE : ECONNRESET;
  return Descriptor();
}

}  // namespace idist::detail
