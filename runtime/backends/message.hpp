// A send or a receive on plain host memory. It needs no LibTorch.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <list>

namespace idist::detail {

struct Envelope {
  static constexpr int anyone = -1;

  int peer;  // a position in the group
  int tag;
  std::uint16_t label = 0;  // what the bytes are, for the receiver to check
  std::size_t bytes = 0;
};

struct Message {
  // A receive names only the peer and the tag, and is given the sender's.
  Envelope envelope;
  // What a send sends.
  void* data = nullptr;
  // Only a receive has this. It runs on any thread, and says where the bytes go, or null to drop them.
  std::function<void*(const Envelope&)> place{};

  // The rest is the backend's.
  std::function<void()> then{};
  std::exception_ptr error{};
  bool is_done = false;
  bool is_awaited = false;
  std::list<Message*>::iterator entry{};
};

}  // namespace idist::detail
