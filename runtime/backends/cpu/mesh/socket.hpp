// The sockets of a mesh. None of them blocks. A forked child, such as a data loader, does not keep them open, so the
// other end sees at once when this process has ended.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <functional>
#include <string>

#include "runtime/backends/network.hpp"
#include "runtime/base/descriptor.hpp"

namespace idist::detail::shm {

class Socket {
 public:
  Socket() = default;
  // Takes what `open` returns. If that is empty, so is this, and errno says why.
  explicit Socket(const std::function<Descriptor()>& open);
  Socket(Socket&&) = default;
  Socket& operator=(Socket other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket();

  explicit operator bool() const { return static_cast<bool>(descriptor_); }
  int get() const { return descriptor_.get(); }

 private:
  Descriptor descriptor_;
};

// Ranks exchange it as plain bytes.
struct TcpAddress {
  union {
    sockaddr_in6 ipv6{};
    sockaddr any;
  };

  std::string text() const;
};

// Listens at a port of the kernel's choosing. Of several interfaces, ranks take turns by their `turn`. Throws.
std::pair<Socket, TcpAddress> listen_on(const Network& network, int turn);
// These two give an empty Socket and errno if they fail. The first does not wait for the connection.
Socket dial(const TcpAddress& address);
Socket accept_from(const Socket& listener);
// For a TCP connection that has been made.
void avoid_pacing(const Socket& socket);

}  // namespace idist::detail::shm
