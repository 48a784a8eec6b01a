#include "launcher/pmix/messages.hpp"

#include <boost/endian/conversion.hpp>

#include "runtime/base/bytes.hpp"

namespace idistrun::pmix {
namespace {

struct Header {
  Message::Kind kind;
  std::int32_t rank;
  std::int32_t number;
  std::uint32_t size;
};

}  // namespace

std::string encode(const Message& message) {
  const auto size = static_cast<std::uint32_t>(message.data.size());
  return idist::bytes_of(Header{message.kind, message.rank, message.number, size}) + message.data;
}

std::optional<Message> take_message(std::string& bytes) {
  if (bytes.size() < sizeof(Header)) return std::nullopt;
  const auto header = idist::value_at<Header>(bytes.data());
  if (bytes.size() - sizeof header < header.size) return std::nullopt;
  Message message{header.kind, header.rank, header.number, bytes.substr(sizeof header, header.size)};
  bytes.erase(0, sizeof header + header.size);
  return message;
}

// After a header come the security mode, the credential's size, the credential, a 0 for a plain client, the namespace
// and the rank. Texts end with a 0, and numbers are big-endian.
Greeting read_greeting(std::string_view bytes, std::string_view name_space) {
  constexpr std::size_t header_size = 16;
  constexpr std::string_view mode("native\0\0\0\0\x08", 11);
  constexpr std::size_t credential_offset = header_size + mode.size();
  const std::string name = '\0' + std::string(name_space) + '\0';
  const std::size_t rank_offset = credential_offset + credential_size + name.size();

  if (bytes.size() < rank_offset + sizeof(std::uint32_t)) return {};
  if (!bytes.substr(header_size).starts_with(mode) || !bytes.substr(0, rank_offset).ends_with(name)) {
    return {Greeting::State::junk};
  }
  const auto rank = boost::endian::big_to_native(idist::value_at<std::uint32_t>(&bytes[rank_offset]));
  return {Greeting::State::whole, rank, credential_offset};
}

}  // namespace idistrun::pmix
