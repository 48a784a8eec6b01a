// The byte format of a connection between two launchers, without the socket. docs/internals/protocol.md describes it.
// Each side sends a greeting of fixed size and then frames. With a secret, each frame carries a MAC over both sides'
// nonces, its direction and its number, so a valid first frame proves that its sender knows the secret.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "rendezvous/protocol/codec.hpp"

namespace idistrun::net {

inline constexpr std::uint32_t protocol_version = 3;
inline constexpr std::string_view magic = "IDRN";  // its first byte is no opcode of the store
inline constexpr std::size_t nonce_size = 32;
inline constexpr std::size_t stranger_frame_limit = std::size_t{16} << 10;
inline constexpr std::size_t frame_limit = std::size_t{2} << 20;

// An empty frame, which says that the first one's MAC was wrong and gives away nothing about the secret.
inline constexpr std::string_view rejection("\0\0\0\0", 4);

using membership::ProtocolError;

// The peer is a launcher, but has another version or secret.
struct Mismatch : ProtocolError {
  using ProtocolError::ProtocolError;
};

// The peer is a node of another job, at a port that had to be guessed.
struct OtherJob : Mismatch {
  using Mismatch::Mismatch;
};

// How this node proves that it belongs to the job.
struct Secret {
  enum class Use {
    never,  // it trusts the network
    always,
    between_machines,  // two launchers on one machine ask the kernel whether they have the same user
  };

  static Secret of(std::string text);

  Use use = Use::never;
  std::function<std::string()> read;  // throws std::runtime_error
  std::string remedy;                 // for when the other node's differs
  std::string job;                    // if set, other jobs' nodes are told from those of this one with a wrong secret
};

std::string random_bytes(std::size_t count);

class Framing {
 public:
  enum class Side { member, coordinator };

  Framing(Side side, Secret secret, std::string nonce = random_bytes(nonce_size),
          std::uint32_t version = protocol_version);

  std::string greeting() const;
  void feed(std::string_view bytes) { buffer_ += bytes; }

  // Both throw ProtocolError, after which the connection is of no use.
  bool greeted();
  std::optional<std::string> next();

  // By its greeting, also if that has thrown for another reason.
  bool is_of_this_job() const { return is_of_this_job_; }

  // Both only once greeted. Whoever goes without the secret must make sure of the other end's user.
  bool goes_without_secret() const { return secret_.use != Secret::Use::never && key_.empty(); }
  std::string seal(std::string_view payload);

 private:
  void agree_on_key(Secret::Use theirs, const std::string& their_nonce);
  [[noreturn]] void throw_wrong_secret() const;
  std::string mac(Side sender, std::uint64_t number, std::string_view payload) const;

  Side side_;
  Secret secret_;
  std::string nonce_;
  std::uint32_t version_;
  std::string key_;
  std::string buffer_;
  bool is_of_this_job_ = false;
  bool greeted_ = false;
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
};

}  // namespace idistrun::net
