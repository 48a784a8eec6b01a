// The byte format of a connection between two launchers, without the socket. docs/architecture.md describes it.
// Each side sends a greeting of fixed size and then frames. With a secret, each frame carries a MAC over both sides'
// nonces, its direction and its number, so a valid first frame proves that its sender knows the secret.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace idistrun::net {

inline constexpr std::uint32_t protocol_version = 2;
inline constexpr std::string_view magic = "IDRN";  // its first byte is no opcode of the store
inline constexpr std::size_t nonce_size = 32;
inline constexpr std::size_t stranger_frame_limit = std::size_t{16} << 10;
inline constexpr std::size_t frame_limit = std::size_t{2} << 20;

// An empty frame, which says that the first one's MAC was wrong and gives away nothing about the secret.
inline constexpr std::string_view rejection("\0\0\0\0", 4);

struct ProtocolError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The peer is a launcher, but has another version or secret.
struct Mismatch : ProtocolError {
  using ProtocolError::ProtocolError;
};

std::string random_bytes(std::size_t count);

class Session {
 public:
  enum class Side { member, coordinator };

  // An empty secret means none.
  Session(Side side, std::string secret, std::string nonce = random_bytes(nonce_size),
          std::uint32_t version = protocol_version);

  std::string greeting() const;
  void feed(std::string_view bytes) { buffer_ += bytes; }

  // Both throw ProtocolError, after which the session is of no use.
  bool greeted();
  std::optional<std::string> next();

  // Only once greeted.
  std::string seal(std::string_view payload);

 private:
  std::string mac(Side sender, std::uint64_t number, std::string_view payload) const;

  Side side_;
  std::string secret_;
  std::string nonce_;
  std::uint32_t version_;
  std::string key_;
  std::string buffer_;
  bool greeted_ = false;
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
};

}  // namespace idistrun::net
