// The owner of a file descriptor, and the passing of descriptors between processes of one machine.
#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <optional>
#include <string_view>
#include <utility>

namespace idist::detail {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

// Abstract Unix sockets, which leave no file behind. Neither blocks; a failure gives an empty Descriptor and errno.
Descriptor listen_locally(std::string_view name);
Descriptor call_locally(std::string_view name);
std::optional<ucred> peer_of(int socket);

// Sends a copy of `passed` with `bytes`, of which there is at least one.
bool send_descriptor(int socket, int passed, std::string_view bytes);
// Reads as many bytes as were sent with the descriptor.
Descriptor receive_descriptor(int socket, void* bytes, std::size_t count);

}  // namespace idist::detail
