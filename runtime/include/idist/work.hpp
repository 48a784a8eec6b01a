// The result of a call that returns before its communication is done.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#pragma GCC visibility push(default)
namespace idist {

namespace detail {
struct Access;
class WorkState;
}  // namespace detail

/// Leave the call's tensors alone until it is complete. Copies share one state; a dropped Work still runs to its end.
class Work {
 public:
  /// One that is complete and has no result.
  Work() = default;

  /// Returns what the blocking call would, or throws what it would. May be called again.
  /// On NCCL it is the current CUDA stream that waits, not the host.
  at::Tensor wait() const;
  /// Whether wait() would return or throw at once. Once it is true, results that are written in place are there.
  bool is_completed() const;
  /// For irecv: waits, and returns the sender's rank. For any other call: waits, and returns -1.
  int source() const;

 private:
  friend struct detail::Access;
  explicit Work(std::shared_ptr<detail::WorkState> state) : state_(std::move(state)) {}
  std::shared_ptr<detail::WorkState> state_;
};

}  // namespace idist
#pragma GCC visibility pop
