#include "rendezvous/net/framing.hpp"

#include <fmt/format.h>
#include <mbedtls/md.h>
#include <sys/random.h>

#include <boost/endian/conversion.hpp>
#include <cerrno>
#include <system_error>

#include "runtime/base/bytes.hpp"

extern "C" {
#include <mbedtls/constant_time.h>
}

namespace idistrun::net {
namespace {

constexpr std::size_t mac_size = 32;
constexpr std::size_t length_size = 4;
constexpr std::size_t version_size = 4;
constexpr std::size_t tag_size = 8;
constexpr std::size_t use_offset = magic.size() + version_size;
constexpr std::size_t greeting_size = use_offset + 1 + tag_size + nonce_size;

using boost::endian::big_to_native;
using boost::endian::native_to_big;

std::string hmac(const std::string& key, const std::string& text) {
  const auto bytes = [](const std::string& string) { return reinterpret_cast<const unsigned char*>(string.data()); };
  std::string digest(mac_size, '\0');
  if (mbedtls_md_hmac(mbedtls_md_info_from_type(MBEDTLS_MD_SHA256), bytes(key), key.size(), bytes(text), text.size(),
                      reinterpret_cast<unsigned char*>(digest.data())) != 0) {
    throw std::runtime_error("cannot compute an HMAC");
  }
  return digest;
}

std::string tag_of(const std::string& job) { return hmac(std::string(magic), job).substr(0, tag_size); }

}  // namespace

std::string random_bytes(std::size_t count) {
  std::string bytes(count, '\0');
  if (getrandom(bytes.data(), count, 0) != static_cast<ssize_t>(count)) {
    throw std::system_error(errno, std::generic_category(), "getrandom");
  }
  return bytes;
}

Secret Secret::of(std::string text) {
  return {Use::always, [text = std::move(text)] { return text; }};
}

Framing::Framing(Side side, Secret secret, std::string nonce, std::uint32_t version)
    : side_(side), secret_(std::move(secret)), nonce_(std::move(nonce)), version_(version) {}

std::string Framing::greeting() const {
  return std::string(magic) + idist::bytes_of(native_to_big<std::uint32_t>(version_)) + static_cast<char>(secret_.use) +
         tag_of(secret_.job) + nonce_;
}

bool Framing::greeted() {
  if (greeted_) return true;
  const std::string_view bytes = buffer_;
  if (!magic.starts_with(bytes.substr(0, magic.size()))) throw ProtocolError("it is not idistrun");
  if (bytes.size() < use_offset) return false;

  if (const auto version = big_to_native(idist::value_at<std::uint32_t>(&bytes[magic.size()])); version != version_) {
    throw Mismatch(
        fmt::format("it speaks protocol version {}, but this node speaks version {}; run one release of "
                    "idistrun on all nodes",
                    version, version_));
  }
  if (bytes.size() < greeting_size) return false;
  if (bytes.substr(use_offset + 1, tag_size) != tag_of(secret_.job)) {
    throw OtherJob("it is a node of another job; give each job its own port");
  }
  is_of_this_job_ = true;
  agree_on_key(static_cast<Secret::Use>(bytes[use_offset]), buffer_.substr(greeting_size - nonce_size, nonce_size));
  buffer_.erase(0, greeting_size);
  greeted_ = true;
  return true;
}

void Framing::agree_on_key(Secret::Use theirs, const std::string& their_nonce) {
  using Use = Secret::Use;
  if (const bool has_secret = theirs != Use::never; has_secret != (secret_.use != Use::never)) {
    throw Mismatch(fmt::format("{}; give all nodes the same secret, or all --trust-network",
                               has_secret ? "it has a secret, but this node has --trust-network"
                                          : "it has --trust-network, but this node has a secret"));
  }
  if (theirs == secret_.use && theirs != Use::always) return;
  try {
    key_ = hmac(secret_.read(), side_ == Side::member ? nonce_ + their_nonce : their_nonce + nonce_);
  } catch (const std::runtime_error& error) {
    throw Mismatch(error.what());
  }
}

void Framing::throw_wrong_secret() const { throw Mismatch("the two nodes have different secrets" + secret_.remedy); }

std::optional<std::string> Framing::next() {
  if (!greeted() || buffer_.size() < length_size) return std::nullopt;
  const std::size_t size = big_to_native(idist::value_at<std::uint32_t>(buffer_.data()));
  if (size == 0 && received_ == 0 && !key_.empty()) throw_wrong_secret();
  const std::size_t limit = received_ == 0 && side_ == Side::coordinator ? stranger_frame_limit : frame_limit;
  if (size == 0 || size > limit) {
    throw ProtocolError(fmt::format("it sent a frame of {} bytes; the limit is {}", size, limit));
  }

  const std::size_t end = length_size + size + (key_.empty() ? 0 : mac_size);
  if (buffer_.size() < end) return std::nullopt;
  std::string payload = buffer_.substr(length_size, size);
  if (!key_.empty()) {
    const std::string expected = mac(side_ == Side::member ? Side::coordinator : Side::member, received_, payload);
    if (mbedtls_ct_memcmp(expected.data(), &buffer_[end - mac_size], mac_size) != 0) {
      if (received_ == 0) throw_wrong_secret();
      throw ProtocolError("one of its frames was altered on the way");
    }
  }
  buffer_.erase(0, end);
  ++received_;
  return payload;
}

std::string Framing::seal(std::string_view payload) {
  std::string frame = idist::bytes_of(native_to_big<std::uint32_t>(payload.size())).append(payload);
  if (!key_.empty()) frame += mac(side_, sent_, payload);
  ++sent_;
  return frame;
}

std::string Framing::mac(Side sender, std::uint64_t number, std::string_view payload) const {
  return hmac(key_, (sender == Side::member ? "M" : "C") + idist::bytes_of(native_to_big(number)).append(payload));
}

}  // namespace idistrun::net
