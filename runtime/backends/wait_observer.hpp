// Lets the caller of a blocking collective use the time in which it waits for the other members.
#pragma once

namespace idist::detail {

class WaitObserver {
 public:
  // This member's data is on its way. What it does now delays nobody, and is mostly over before the others' arrives.
  virtual void on_posted() = 0;
  virtual void on_long_wait() = 0;

 protected:
  ~WaitObserver() = default;
};

}  // namespace idist::detail
