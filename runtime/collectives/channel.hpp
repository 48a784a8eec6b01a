// A c10d backend behind plain signatures, which spares the rest of the library c10d's headers and their versions.
// Tensors are contiguous, ranks are positions in the group, and a failure is thrown by the wait, never by the start.
// A collective takes the `call` that it is part of, for a backend that compares calls.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <idist/op.hpp>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/backends/capabilities.hpp"
#include "runtime/backends/direct_path.hpp"

namespace idist::detail {

struct Transfer {
  // Returns the sender of a message that was received.
  std::function<int()> wait;
  // On some backends a message completes only inside wait().
  std::function<bool()> is_completed;
  // Has a wait() on another thread throw. Null if the backend cannot.
  std::function<void()> interrupt;
};

class Channel {
 public:
  Channel() = default;
  Channel(BackendPointer backend, Capabilities capabilities, DirectPath* direct = nullptr);

  explicit operator bool() const { return backend_ != nullptr; }
  const std::shared_ptr<c10d::Backend>& backend() const { return backend_; }
  const Capabilities& capabilities() const { return capabilities_; }
  // Null if the backend has none.
  DirectPath* direct() const { return direct_; }
  bool on_device() const { return !memory.is_cpu(); }

  // `op` is one that the backend has.
  Transfer all_reduce(const Call& call, const at::Tensor& tensor, Op op) const;
  Transfer reduce(const Call& call, const at::Tensor& tensor, int root, Op op) const;
  Transfer reduce_scatter(const Call& call, at::Tensor output, at::Tensor input, Op op) const;
  Transfer broadcast(const Call& call, const at::Tensor& tensor, int root) const;
  Transfer all_gather(const Call& call, at::Tensor output, at::Tensor input) const;
  // The lists are empty except on the root.
  Transfer gather(const Call& call, const Tensors& outputs, const at::Tensor& input, int root) const;
  Transfer scatter(const Call& call, const at::Tensor& output, const Tensors& inputs, int root) const;
  // No counts mean equal shares.
  Transfer all_to_all(const Call& call, at::Tensor output, at::Tensor input,
                      std::vector<std::int64_t> output_counts = {}, std::vector<std::int64_t> input_counts = {}) const;
  Transfer barrier() const;
  Transfer send(const at::Tensor& tensor, int peer, int tag) const;
  // `peer` may be any_rank.
  Transfer recv(const at::Tensor& tensor, int peer, int tag) const;
  // Only with a direct path.
  Transfer post(std::function<void(HostCollectives&)> steps) const;
  Transfer post(const Message& message, const Tensors& tensors) const;

  // Where the tensors must be.
  c10::Device memory = c10::kCPU;

 private:
  template <class Start>
  Transfer collective(const Call& call, const Start& start) const;
  template <class Start>
  Transfer transfer(const Start& start, std::optional<int> peer = std::nullopt) const;

  std::shared_ptr<c10d::Backend> backend_;
  Capabilities capabilities_;
  DirectPath* direct_ = nullptr;
};

// All the channels of one group.
struct Channels {
  Channel host;
  // Null unless the tensors on this rank's device have a backend of their own.
  Channel device;
  // Null if the backend finds the ranks without one.
  std::shared_ptr<c10d::Store> store;
  // Whether they belong to a process group that sync() adopted.
  bool are_borrowed = false;

  // Waits for what is under way, or gives it up. Leaves borrowed channels alone.
  void shut_down(bool in_order) const;
};

}  // namespace idist::detail
