// What an agent and its PMIx helper tell each other, and the greeting with which a PMIx client opens its connection.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace idistrun::pmix {

struct Message {
  enum class Kind : std::int32_t {
    ready,      // `number` is libpmix's port, and `data` the credential that it asks of clients
    fence,      // with this node's `data` from the helper, and with all nodes' in the answer
    log,        // `data` is for the stderr of `rank`; the answer is empty
    finalized,  // by `rank`
    aborted,    // by `rank`, with the code in `number`
  };

  Kind kind = Kind::ready;
  std::int32_t rank = 0;
  std::int32_t number = 0;
  std::string data;
};

std::string encode(const Message& message);

// Removes the first message from `bytes`, if it is whole.
std::optional<Message> take_message(std::string& bytes);

inline constexpr std::size_t credential_size = 8;  // a user and a group

struct Greeting {
  enum class State { partial, whole, junk };

  State state = State::partial;
  std::uint32_t rank = 0;
  std::size_t credential_offset = 0;
};

// Reads only as far as the rank. A client of another namespace is junk.
Greeting read_greeting(std::string_view bytes, std::string_view name_space);

}  // namespace idistrun::pmix
