#include "launcher/process/local_socket.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <set>
#include <system_error>

namespace idistrun::process {
namespace {

Descriptor open_local_socket() { return {socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket"}; }

template <class Call>
bool at_name(const Call& call, const Descriptor& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return call(socket.get(), reinterpret_cast<sockaddr*>(&address), offsetof(sockaddr_un, sun_path) + 1 + length) == 0;
}

}  // namespace

Descriptor listen_locally(const std::string& name) {
  Descriptor socket = open_local_socket();
  // The kernel lowers that to net.core.somaxconn.
  constexpr int backlog = 8192;
  if (!at_name(bind, socket, name) || listen(socket.get(), backlog) != 0) {
    throw std::system_error(errno, std::generic_category(), "listen");
  }
  return socket;
}

Descriptor call_locally(const std::string& name) {
  Descriptor socket = open_local_socket();
  return at_name(connect, socket, name) ? std::move(socket) : Descriptor();
}

std::optional<pid_t> own_peer(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.uid != geteuid()) return std::nullopt;
  return peer.pid;
}

std::vector<std::string> local_listeners(std::string_view prefix) {
  // A listener's connections are listed under its name too.
  std::set<std::string> names;
  const std::string mark = " @" + std::string(prefix);
  std::ifstream sockets("/proc/net/unix");
  for (std::string line; std::getline(sockets, line);) {
    if (const auto start = line.find(mark); start != std::string::npos) names.insert(line.substr(start + 2));
  }
  return {names.begin(), names.end()};
}

std::optional<Parcel> receive_parcel(int socket, std::size_t limit) {
  Parcel parcel{.text = std::string(limit, '\0')};
  iovec data{parcel.text.data(), limit};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  // With room for no more than one descriptor, so that the kernel closes any others.
  msghdr message{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = CMSG_LEN(sizeof(int))};
  const ssize_t size = recvmsg(socket, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  if (size < 0 && errno == EAGAIN) return std::nullopt;
  if (size <= 0) return Parcel();
  parcel.text.resize(size);
  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof(int))) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(header), sizeof number);
    parcel.attached = {number, "recvmsg"};
  }
  return parcel;
}

}  // namespace idistrun::process
