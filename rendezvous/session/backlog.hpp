// Carries one end of a session across broken connections. Both ends count the messages that they take, so none has a
// number.
#pragma once

#include <cstdint>
#include <list>

#include "rendezvous/protocol/messages.hpp"

namespace idistrun::membership {

class Backlog {
 public:
  // Signals beyond this are dropped. Nothing else comes in numbers.
  static constexpr std::size_t signal_limit = 1024;

  // Returns whether to send it.
  bool keep(const Message& message) {
    if (std::holds_alternative<Notify>(message) && unconfirmed_.size() >= signal_limit) return false;
    if (is_counted(message)) unconfirmed_.push_back(message);
    return true;
  }
  void confirm(std::int64_t count) {
    for (; confirmed_ < count && !unconfirmed_.empty(); ++confirmed_) unconfirmed_.pop_front();
  }
  const std::list<Message>& unconfirmed() const { return unconfirmed_; }

  void count(const Message& message) { received_ += is_counted(message) ? 1 : 0; }
  std::int64_t received() const { return received_; }

 private:
  std::list<Message> unconfirmed_;
  std::int64_t confirmed_ = 0;
  std::int64_t received_ = 0;
};

}  // namespace idistrun::membership
