// How our own backends wait for the other members. It needs no LibTorch.
#pragma once

#include <chrono>
#include <stdexcept>

namespace idist::detail {

// A peer did not answer in time.
class [[gnu::visibility("default")]] Timeout : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Lets the caller of a blocking collective use the time in which it waits.
class WaitObserver {
 public:
  // This member's data is on its way. What it does now delays nobody, and is mostly over before the others' arrives.
  virtual void on_posted() = 0;
  virtual void on_long_wait() = 0;

 protected:
  ~WaitObserver() = default;
};

struct WaitPolicy {
  std::chrono::milliseconds timeout{};
  WaitObserver* observer = nullptr;
};

}  // namespace idist::detail
