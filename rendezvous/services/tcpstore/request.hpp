// The requests of PyTorch's TCPStore protocol, and a parser that takes them in arbitrary pieces.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/bytes.hpp"

namespace idistrun::services {

// The first three are PyTorch's own.
inline constexpr std::size_t key_limit = std::size_t{8} << 10;
inline constexpr std::size_t value_limit = std::size_t{8} << 20;
inline constexpr std::size_t key_count_limit = 131072;
inline constexpr std::size_t message_limit = std::size_t{256} << 20;

// Roughly what an entry costs besides its bytes, so that a store's capacity also bounds tiny entries.
inline constexpr std::size_t entry_overhead = 128;

// The first request of a client: VALIDATE and its magic number.
inline constexpr std::string_view validation("\x00\xce\xf7\x85\x3c", 5);

using idist::bytes_of;

inline std::string blob(const std::string& bytes) { return bytes_of<std::uint64_t>(bytes.size()) + bytes; }

enum class StoreOp : std::uint8_t {
  validate,
  set,
  compare_set,
  get,
  add,
  check,
  wait,
  count_keys,
  delete_key,
  append,
  multi_get,
  multi_set,
  cancel_wait,
  ping,
  queue_push,
  queue_pop,
  queue_length,
  list_keys,
  barrier,
};

struct StoreRequest {
  StoreOp op{};
  std::vector<std::string> keys;
  std::vector<std::string> values;
  std::int64_t number = 0;
};

// The protocol has no error reply: the only answer to this is to close the connection.
struct BadRequest : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class RequestParser {
 public:
  void feed(std::string_view bytes);
  std::optional<StoreRequest> next();

  // Whether the client opened as PyTorch 2.3 and later do, and so is no stray connection.
  bool validated() const { return protocol_ == Protocol::current; }

 private:
  enum class Protocol { unknown, current, torch_2_1 };

  std::string buffer_;
  std::size_t consumed_ = 0;
  std::size_t needed_ = 1;  // by the next request, at least; parsing again any sooner is futile
  Protocol protocol_ = Protocol::unknown;
};

}  // namespace idistrun::services
