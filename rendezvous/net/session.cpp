#include "rendezvous/net/session.hpp"

#include <fmt/format.h>
#include <mbedtls/md.h>
#include <sys/random.h>

#include <cerrno>
#include <system_error>

extern "C" {
#include <mbedtls/constant_time.h>
}

namespace idistrun::net {
namespace {

constexpr std::size_t mac_size = 32;
constexpr std::size_t length_size = 4;
constexpr std::size_t version_size = 4;
constexpr std::size_t greeting_size = magic.size() + version_size + 1 + nonce_size;

std::string big_endian(std::uint64_t value, std::size_t size) {
  std::string bytes(size, '\0');
  for (; size > 0; value >>= 8) bytes[--size] = static_cast<char>(value & 0xff);
  return bytes;
}

std::uint64_t number_in(std::string_view bytes) {
  std::uint64_t value = 0;
  for (const char byte : bytes) value = value << 8 | static_cast<unsigned char>(byte);
  return value;
}

std::string hmac(const std::string& key, const std::string& text) {
  const auto bytes = [](const std::string& string) { return reinterpret_cast<const unsigned char*>(string.data()); };
  std::string digest(mac_size, '\0');
  if (mbedtls_md_hmac(mbedtls_md_info_from_type(MBEDTLS_MD_SHA256), bytes(key), key.size(), bytes(text), text.size(),
                      reinterpret_cast<unsigned char*>(digest.data())) != 0) {
    throw std::runtime_error("cannot compute an HMAC");
  }
  return digest;
}

[[noreturn]] void throw_wrong_secret() {
  throw Mismatch("the two nodes have different secrets; give all the same --secret-file or IDIST_SECRET");
}

}  // namespace

std::string random_bytes(std::size_t count) {
  std::string bytes(count, '\0');
  if (getrandom(bytes.data(), count, 0) != static_cast<ssize_t>(count)) {
    throw std::system_error(errno, std::generic_category(), "getrandom");
  }
  return bytes;
}

Session::Session(Side side, std::string secret, std::string nonce, std::uint32_t version)
    : side_(side), secret_(std::move(secret)), nonce_(std::move(nonce)), version_(version) {}

std::string Session::greeting() const {
  return std::string(magic) + big_endian(version_, version_size) + big_endian(secret_.empty() ? 0 : 1, 1) + nonce_;
}

bool Session::greeted() {
  if (greeted_) return true;
  const std::string_view bytes = buffer_;
  if (!magic.starts_with(bytes.substr(0, magic.size()))) throw ProtocolError("it is not idistrun");
  if (bytes.size() < greeting_size) return false;

  if (const auto version = number_in(bytes.substr(magic.size(), version_size)); version != version_) {
    throw Mismatch(
        fmt::format("it speaks protocol version {}, but this node speaks version {}; run one release of "
                    "idistrun on all nodes",
                    version, version_));
  }
  if (const bool has_secret = bytes[magic.size() + version_size] != 0; has_secret == secret_.empty()) {
    throw Mismatch(
        fmt::format("it has {} secret, but this node has {}; give all the same --secret-file or IDIST_SECRET",
                    has_secret ? "a" : "no", has_secret ? "none" : "one"));
  }
  const std::string theirs(bytes.substr(greeting_size - nonce_size, nonce_size));
  if (!secret_.empty()) key_ = hmac(secret_, side_ == Side::member ? nonce_ + theirs : theirs + nonce_);
  buffer_.erase(0, greeting_size);
  greeted_ = true;
  return true;
}

std::optional<std::string> Session::next() {
  if (!greeted() || buffer_.size() < length_size) return std::nullopt;
  const std::size_t size = number_in(std::string_view(buffer_).substr(0, length_size));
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

std::string Session::seal(std::string_view payload) {
  std::string frame = big_endian(payload.size(), length_size).append(payload);
  if (!key_.empty()) frame += mac(side_, sent_, payload);
  ++sent_;
  return frame;
}

std::string Session::mac(Side sender, std::uint64_t number, std::string_view payload) const {
  return hmac(key_, (sender == Side::member ? "M" : "C") + big_endian(number, sizeof number).append(payload));
}

}  // namespace idistrun::net
