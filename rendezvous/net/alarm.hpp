// A timer that follows a state machine's deadline.
#pragma once

#include <boost/asio/steady_timer.hpp>
#include <chrono>
#include <functional>
#include <optional>

namespace idistrun::net {

// Must live as long as the event loop runs. It may ring for a deadline that has just been moved.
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
    timer_.async_wait([this](boost::system::error_code error) {
      if (error) return;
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
