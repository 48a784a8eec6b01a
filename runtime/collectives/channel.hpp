// A c10d backend behind plain signatures, which spares the rest of the library c10d's headers and their versions.
// Tensors are contiguous, ranks are positions in the group, and a failure is thrown by the wait, never by the start.
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <functional>
#include <idist/op.hpp>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/backends/gloo/gloo.hpp"

namespace c10d {
class Backend;
class ProcessGroup;
class Store;
}  // namespace c10d

namespace idist::detail {

namespace shm {
class Engine;
}  // namespace shm

struct Transfer {
  // Returns the sender of a message that was received.
  std::function<int()> wait;
  // Gloo's messages complete only inside wait().
  std::function<bool()> is_completed;
  // Has a wait() on another thread throw. Null if the backend cannot.
  std::function<void()> interrupt;
};

class Channel {
 public:
  Channel() = default;
  explicit Channel(std::shared_ptr<c10d::Backend> backend);
  explicit Channel(c10::intrusive_ptr<c10d::Backend> backend);

  explicit operator bool() const { return backend_ != nullptr; }
  const std::shared_ptr<c10d::Backend>& backend() const { return backend_; }
  const std::string& name() const { return name_; }

  // `op` is one that the backend has.
  Transfer all_reduce(const at::Tensor& tensor, Op op) const;
  Transfer reduce(const at::Tensor& tensor, int root, Op op) const;
  Transfer reduce_scatter(at::Tensor output, at::Tensor input, Op op) const;
  Transfer broadcast(const at::Tensor& tensor, int root) const;
  Transfer all_gather(at::Tensor output, at::Tensor input) const;
  // The lists are empty except on the root.
  Transfer gather(const std::vector<at::Tensor>& outputs, const at::Tensor& input, int root) const;
  Transfer scatter(const at::Tensor& output, const std::vector<at::Tensor>& inputs, int root) const;
  // No counts mean equal shares.
  Transfer all_to_all(at::Tensor output, at::Tensor input, std::vector<std::int64_t> output_counts = {},
                      std::vector<std::int64_t> input_counts = {}) const;
  Transfer barrier(c10::Device device) const;
  Transfer send(const at::Tensor& tensor, int peer, int tag) const;
  // `peer` may be any_rank.
  Transfer recv(const at::Tensor& tensor, int peer, int tag) const;

  // Waits for what is under way, or gives it up.
  void shut_down(bool in_order) const;

 private:
  template <class Start>
  Transfer transfer(const Start& start, std::optional<int> peer = std::nullopt) const;

  std::shared_ptr<c10d::Backend> backend_;
  std::string name_;
};

struct Channels {
  Channel host;
  // Of `host`, if that is on shared memory.
  std::shared_ptr<shm::Engine> engine;
  // Null unless GPU tensors have a backend of their own.
  Channel gpu;
  c10::Device device = c10::kCPU;
  // Null on MPI.
  std::shared_ptr<c10d::Store> store;
  // Whether they belong to a process group that sync() adopted.
  bool are_borrowed = false;
};

// Collective among `ranks`.
Channel mpi_channel(const std::vector<int>& ranks, std::chrono::milliseconds timeout);

// Nothing if the key has not been set.
std::optional<std::string> read_key(c10d::Store& store, const std::string& key);
void write_key(c10d::Store& store, const std::string& key, const std::string& value);

int gpu_count();
c10::Device current_gpu();
void select_gpu(c10::Device device);

// One line of an exception's text, without LibTorch's stack trace or Gloo's source position.
std::string gist_of(const std::exception& error);

}  // namespace idist::detail
