// A stream of bytes in each direction between two members: over TCP between nodes, and through shared memory within
// one. Nothing here blocks but Sleeper::sleep(). A link serves one thread at a time.
#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <vector>

#include "runtime/backends/cpu/mesh/socket.hpp"

namespace idist::detail::shm {

class LinkClosed : public std::runtime_error {
 public:
  LinkClosed() : std::runtime_error("the other end has closed the link") {}
};

class Link {
 public:
  enum Direction : short { In = POLLIN, Out = POLLOUT };

  virtual ~Link() = default;

  // Both return how many bytes they have moved, which may be none. `parts` hold at least one byte. They throw
  // LinkClosed once no more will ever move.
  virtual std::size_t write(std::span<const iovec> parts) = 0;
  virtual std::size_t read(std::span<const iovec> parts) = 0;

  // What to poll for until bytes can move that way. Nothing if they can already.
  virtual std::optional<pollfd> prepare_to_sleep(Direction direction) = 0;
  virtual void on_woken() {}
};

std::unique_ptr<Link> make_tcp_link(Socket socket);

// One end makes the memory, and passes it to the other over `socket`. `members` is the size of their node.
Descriptor make_ring_memory(int members);
std::unique_ptr<Link> make_ring_link(Socket socket, const Descriptor& memory, int members, bool has_made_it);

// Drops the first `bytes` of `parts`, and any empty ones that follow.
inline void consume(std::span<iovec>& parts, std::size_t bytes) {
  for (; !parts.empty() && bytes >= parts.front().iov_len; parts = parts.subspan(1)) bytes -= parts.front().iov_len;
  if (parts.empty()) return;
  parts.front() = {static_cast<std::byte*>(parts.front().iov_base) + bytes, parts.front().iov_len - bytes};
}

// Room for up to that many bytes that nobody wants.
iovec discarding(std::size_t bytes);

// Wakes a thread that polls it.
class Bell {
 public:
  Bell();
  int get() const { return event_.get(); }
  void ring() const;
  void silence() const;

 private:
  Descriptor event_;
};

// One sleep, until a link is ready or the bell rings. Only sleep() may overlap with other use of the links.
class Sleeper {
 public:
  explicit Sleeper(const Bell& bell) : bell_(bell), polled_{{.fd = bell.get(), .events = POLLIN}}, links_(1) {}

  void watch(Link& link, Link::Direction direction);
  void sleep(std::chrono::milliseconds limit);
  void wake();

 private:
  const Bell& bell_;
  std::vector<pollfd> polled_;
  std::vector<Link*> links_;  // one for each of polled_
  bool is_ready_ = false;
};

}  // namespace idist::detail::shm
