// A timer that follows a state machine's deadline.
#pragma once

#include <boost/asio/steady_timer.hpp>
#include <chrono>
#include <functional>
#include <optional>

namespace idistrun::net {

// Must live as long as the event loop runs. It rings only for the deadline that was set last.
class Alarm {
 public:
  using Time = std::chrono::steady_clock::time_point;

  Alarm(const boost::asio::any_io_executor& executor, std::function<void()> ring)
      : timer_(executor), ring_(std::move(ring)) {}

  void set(std::optional<Time> deadline) {
    if (deadline == deadline_) return;
    deadline_ = deadline;
    timer_.cancel();
    if (!deadline) return;
    timer_.expires_at(*deadline);
    timer_.async_wait([this, deadline](boost::system::error_code error) {
      // A timer that has expired cannot be cancelled, although its handler is still in the loop's queue.
      if (error || deadline != deadline_) return;
      deadline_.reset();
      ring_();
    });
  }

 private:
  boost::asio::steady_timer timer_;
  std::function<void()> ring_;
  std::optional<Time> deadline_;
};

}  // namespace idistrun::net
