#include "launcher/input/input_peek.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "launcher/process/descendants.hpp"

namespace idistrun::input {
namespace {

constexpr std::size_t bulk_size = std::size_t{32} << 10;
constexpr int large_pipe_size = 1 << 20;  // the most that Linux allows a user by default

void enlarge(int pipe) {
  if (fcntl(pipe, F_GETPIPE_SZ) < large_pipe_size) fcntl(pipe, F_SETPIPE_SZ, large_pipe_size);
}

}  // namespace

InputPeek::InputPeek() {
  struct stat status{};
  fstat(STDIN_FILENO, &status);
  if (S_ISREG(status.st_mode) || S_ISBLK(status.st_mode)) {
    kind_ = Kind::file;
  } else if (S_ISSOCK(status.st_mode)) {
    kind_ = Kind::socket;
  } else if (S_ISFIFO(status.st_mode)) {
    kind_ = Kind::pipe;
    copy_ = process::open_pipe();
    null_ = process::open_null();
  } else if (isatty(STDIN_FILENO)) {
    // Another reader may take what poll saw, and a read of stdin itself would then block.
    const int reopened = open("/proc/self/fd/0", O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (reopened >= 0) device_ = {reopened, "open"};
  }
}

std::optional<std::string> InputPeek::look(std::size_t limit) {
  if (!kept_.empty()) return kept_.substr(0, limit);
  if (pollfd input{STDIN_FILENO, POLLIN, 0}; poll(&input, 1, 0) <= 0 || is_lent()) return std::nullopt;
  int ready = 0;
  const bool is_known = kind_ != Kind::file && ioctl(STDIN_FILENO, FIONREAD, &ready) == 0 && ready > 0;
  std::string bytes(is_known ? std::min<std::size_t>(limit, ready) : limit, '\0');
  const ssize_t size = copy_to(bytes);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
  bytes.resize(std::max<ssize_t>(size, 0));
  if (kind_ == Kind::device) kept_ = bytes;
  return bytes;
}

ssize_t InputPeek::copy_to(std::string& buffer) {
  switch (kind_) {
    case Kind::file:
      return pread(STDIN_FILENO, buffer.data(), buffer.size(), lseek(STDIN_FILENO, 0, SEEK_CUR));
    case Kind::socket:
      return recv(STDIN_FILENO, buffer.data(), buffer.size(), MSG_PEEK | MSG_DONTWAIT);
    case Kind::pipe: {
      const ssize_t size = tee(STDIN_FILENO, copy_.write_end.get(), buffer.size(), SPLICE_F_NONBLOCK);
      return size <= 0 ? size : read(copy_.read_end.get(), buffer.data(), size);
    }
    case Kind::device:
      break;
  }
  return read(device_ ? device_.get() : STDIN_FILENO, buffer.data(), buffer.size());
}

void InputPeek::take(std::size_t size) {
  if (size == 0) return;
  switch (kind_) {
    case Kind::file:
      lseek(STDIN_FILENO, static_cast<off_t>(size), SEEK_CUR);
      break;
    case Kind::socket:
      recv(STDIN_FILENO, std::string(size, '\0').data(), size, MSG_DONTWAIT);
      break;
    case Kind::pipe:
      splice(STDIN_FILENO, nullptr, null_.get(), nullptr, size, SPLICE_F_NONBLOCK);
      // A look sees no more than the pipe holds, and each costs a round trip to the reader.
      if (size >= bulk_size) {
        enlarge(STDIN_FILENO);
        enlarge(copy_.write_end.get());
      }
      break;
    case Kind::device:
      kept_.erase(0, size);
      break;
  }
}

process::Descriptor InputPeek::open_epoll() const {
  process::Descriptor epoll(epoll_create1(EPOLL_CLOEXEC), "epoll_create");
  // What epoll refuses, such as a file, never has to be waited for.
  if (epoll_event event{.events = EPOLLIN}; kind_ != Kind::file)
    epoll_ctl(epoll.get(), EPOLL_CTL_ADD, STDIN_FILENO, &event);
  return epoll;
}

// Job control cannot stop a reader in another session, so what is typed at the shell is left to it here.
bool InputPeek::is_lent() { return isatty(STDIN_FILENO) && process::is_in_background(getppid()); }

}  // namespace idistrun::input
