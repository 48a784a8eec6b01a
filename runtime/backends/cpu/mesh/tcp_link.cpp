#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/backends/cpu/mesh/link.hpp"

namespace idist::detail::shm {
namespace {

// Reads ahead, so that a header and a small payload take one system call.
class TcpLink final : public Link {
 public:
  explicit TcpLink(Socket socket) : socket_(std::move(socket)) { avoid_pacing(socket_); }

  // To close with unread bytes resets the connection, and drops what has not left yet. So that gets time to leave.
  ~TcpLink() override {
    int unread = 0;
    int unsent = 0;
    ::ioctl(socket_.get(), SIOCINQ, &unread);
    for (int waited_ms = 0; unread > 0 && waited_ms < 1000; ++waited_ms) {
      pollfd broken{.fd = socket_.get()};
      if (::ioctl(socket_.get(), SIOCOUTQNSD, &unsent) != 0 || unsent == 0 || ::poll(&broken, 1, 1) > 0) break;
    }
  }

  std::size_t write(std::span<const iovec> parts) override {
    const msghdr message{.msg_iov = const_cast<iovec*>(parts.data()), .msg_iovlen = std::min(parts.size(), max_parts)};
    return moved(::sendmsg(socket_.get(), &message, MSG_NOSIGNAL));
  }

  std::size_t read(std::span<const iovec> parts) override {
    if (!ahead_.empty()) return take_ahead(parts);
    std::array<iovec, max_parts + 1> all;
    std::size_t count = 0;
    std::size_t wanted = 0;
    for (; count < std::min(parts.size(), max_parts); ++count) wanted += (all[count] = parts[count]).iov_len;
    all[count++] = {buffer_.data(), buffer_.size()};
    msghdr message{.msg_iov = all.data(), .msg_iovlen = count};
    const std::size_t bytes = moved(::recvmsg(socket_.get(), &message, 0));
    if (bytes > wanted) ahead_ = {buffer_.data(), bytes - wanted};
    return std::min(bytes, wanted);
  }

  std::optional<pollfd> prepare_to_sleep(Direction direction) override {
    if (direction == In && !ahead_.empty()) return std::nullopt;
    return pollfd{.fd = socket_.get(), .events = direction};
  }

 private:
  static constexpr std::size_t max_parts = 256;

  static std::size_t moved(ssize_t result) {
    if (result > 0) return result;
    if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
    if (result < 0 && (errno == ENOMEM || errno == ENOBUFS || errno == EFAULT)) {
      throw std::system_error(errno, std::generic_category(), "a connection to another rank");
    }
    throw LinkClosed();
  }

  std::size_t take_ahead(std::span<const iovec> parts) {
    const std::size_t before = ahead_.size();
    for (; !parts.empty() && !ahead_.empty(); parts = parts.subspan(1)) {
      const std::size_t bytes = std::min(parts.front().iov_len, ahead_.size());
      std::copy_n(ahead_.data(), bytes, static_cast<std::byte*>(parts.front().iov_base));
      ahead_ = ahead_.subspan(bytes);
    }
    return before - ahead_.size();
  }

  Socket socket_;
  std::array<std::byte, 8 << 10> buffer_{};
  std::span<const std::byte> ahead_;  // in buffer_
};

}  // namespace

std::unique_ptr<Link> make_tcp_link(Socket socket) { return std::make_unique<TcpLink>(std::move(socket)); }

}  // namespace idist::detail::shm
