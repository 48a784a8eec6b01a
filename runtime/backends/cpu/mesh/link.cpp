#include "runtime/backends/cpu/mesh/link.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <climits>

namespace idist::detail::shm {

iovec discarding(std::size_t bytes) {
  thread_local std::vector<std::byte> room(64 << 10);
  return {room.data(), std::min(bytes, room.size())};
}

Bell::Bell() : event_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd") {}

void Bell::ring() const { ::eventfd_write(get(), 1); }

void Bell::silence() const {
  eventfd_t rings = 0;
  ::eventfd_read(get(), &rings);
}

void Sleeper::watch(Link& link, Link::Direction direction) {
  const std::optional<pollfd> event = link.prepare_to_sleep(direction);
  is_ready_ |= !event;
  if (!event) return;
  polled_.push_back(*event);
  links_.push_back(&link);
}

void Sleeper::sleep(std::chrono::milliseconds limit) {
  if (is_ready_) return;
  ::poll(polled_.data(), polled_.size(), static_cast<int>(std::clamp<std::int64_t>(limit.count(), 0, INT_MAX)));
}

void Sleeper::wake() {
  for (std::size_t index = 0; index < polled_.size(); ++index) {
    if (polled_[index].revents != 0) links_[index] ? links_[index]->on_woken() : bell_.silence();
  }
}

}  // namespace idist::detail::shm
