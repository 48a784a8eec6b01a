#include "launcher/process/fan_out.hpp"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "launcher/process/descendants.hpp"

namespace idistrun::process {

FanOut::FanOut(std::vector<Descriptor> pipes) {
  for (const Descriptor& pipe : pipes) set_non_blocking(pipe.get());
  thread_ = std::thread(&FanOut::copy, this, std::move(pipes));
}

FanOut::~FanOut() {
  cancel_.write_end = {};
  thread_.join();
}

void FanOut::copy(std::vector<Descriptor> pipes) const {
  // Another reader of a pipe or terminal may take what poll saw, and a blocked read could not be cancelled.
  const int reopened =
      is_interactive(STDIN_FILENO) ? open("/proc/self/fd/0", O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC) : -1;
  const Descriptor input = reopened < 0 ? Descriptor() : Descriptor(reopened, "open");
  constexpr int background_pause_ms = 200;
  std::array<char, 16384> buffer;
  while (!pipes.empty() && wait_for(STDIN_FILENO, POLLIN)) {
    // Job control cannot stop a reader in another session, so what is typed at the shell is left to it here.
    if (isatty(STDIN_FILENO) && is_in_background(getppid())) {
      if (pollfd cancelled{cancel_.read_end.get(), POLLIN, 0}; poll(&cancelled, 1, background_pause_ms) > 0) return;
      continue;
    }
    const ssize_t size = read(input ? input.get() : STDIN_FILENO, buffer.data(), buffer.size());
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) continue;
    if (size <= 0) return;
    for (Descriptor& pipe : pipes) {
      for (ssize_t sent = 0; sent < size && pipe;) {
        if (!wait_for(pipe.get(), POLLOUT)) return;
        const ssize_t written = write(pipe.get(), buffer.data() + sent, size - sent);
        if (written > 0) sent += written;
        if (written < 0 && errno != EAGAIN) pipe = {};
      }
    }
    std::erase_if(pipes, [](const Descriptor& pipe) { return !pipe; });
  }
}

bool FanOut::wait_for(int descriptor, short event) const {
  std::array<pollfd, 2> entries{{{descriptor, event, 0}, {cancel_.read_end.get(), POLLIN, 0}}};
  while (poll(entries.data(), entries.size(), -1) < 0) {
    if (errno != EINTR) return false;
  }
  return entries[1].revents == 0;
}

}  // namespace idistrun::process
