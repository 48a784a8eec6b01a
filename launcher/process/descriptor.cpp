#include "launcher/process/descriptor.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <system_error>

namespace idistrun::process {
namespace {

void check(bool succeeded, const char* call) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), call);
}

}  // namespace

Pipe open_pipe() {
  std::array<int, 2> ends{};
  check(pipe2(ends.data(), O_CLOEXEC) == 0, "pipe");
  return {{ends[0], "pipe"}, {ends[1], "pipe"}};
}

Pipe open_terminal_pipe() {
  try {
    Descriptor master(posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC), "posix_openpt");
    std::array<char, 64> name{};
    check(unlockpt(master.get()) == 0 && ptsname_r(master.get(), name.data(), name.size()) == 0, "ptsname");
    Descriptor slave(open(name.data(), O_RDWR | O_NOCTTY | O_CLOEXEC), "open");
    termios modes{};
    check(tcgetattr(slave.get(), &modes) == 0, "tcgetattr");
    modes.c_oflag &= ~static_cast<tcflag_t>(OPOST);
    check(tcsetattr(slave.get(), TCSANOW, &modes) == 0, "tcsetattr");
    return {std::move(master), std::move(slave)};
  } catch (const std::system_error&) {
    return open_pipe();
  }
}

void set_window_size(int terminal, int rows, int columns) {
  const winsize size{.ws_row = static_cast<unsigned short>(rows), .ws_col = static_cast<unsigned short>(columns)};
  ioctl(terminal, TIOCSWINSZ, &size);
}

bool is_interactive(int descriptor) { return lseek(descriptor, 0, SEEK_CUR) < 0; }

Pipe open_socket_pair(int type) {
  std::array<int, 2> ends{};
  check(socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()) == 0, "socketpair");
  return {{ends[0], "socketpair"}, {ends[1], "socketpair"}};
}

Descriptor open_null() { return {open("/dev/null", O_RDWR | O_CLOEXEC), "open /dev/null"}; }

void set_non_blocking(int descriptor) {
  check(fcntl(descriptor, F_SETFL, fcntl(descriptor, F_GETFL) | O_NONBLOCK) == 0, "fcntl");
}

void ensure_standard_descriptors() {
  for (int number = 0; number <= STDERR_FILENO; ++number) {
    if (fcntl(number, F_GETFD) < 0) check(open("/dev/null", O_RDWR) == number, "open /dev/null");
  }
}

std::vector<int> inherited_descriptors() {
  std::vector<int> numbers;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end; entry != end; entry.increment(error)) {
    const int number = std::stoi(entry->path().filename());
    if (number > STDERR_FILENO && (fcntl(number, F_GETFD) & FD_CLOEXEC) == 0) numbers.push_back(number);
  }
  return numbers;
}

std::string read_to_end(int descriptor, std::size_t limit) {
  std::string content;
  std::array<char, 4096> buffer;
  while (content.size() < limit) {
    const ssize_t size = read(descriptor, buffer.data(), std::min(buffer.size(), limit - content.size()));
    if (size == 0) break;
    check(size > 0 || errno == EINTR, "read");
    if (size > 0) content.append(buffer.data(), size);
  }
  return content;
}

std::string read_file(const std::string& path, std::size_t limit) {
  return read_to_end(Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY), "open").get(), limit);
}

std::string peek_file(const std::string& path, std::size_t limit) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));
  try {
    return file ? read_to_end(file.get(), limit) : "";
  } catch (const std::system_error&) {
    return {};
  }
}

}  // namespace idistrun::process
