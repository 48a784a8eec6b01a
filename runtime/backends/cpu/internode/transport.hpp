// Gloo on plain memory: what carries a group's data between nodes. Every call blocks.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <chrono>
#include <memory>

#include "runtime/backends/c10d_calls.hpp"

namespace idist::detail::shm {

class InterNodeTransport {
 public:
  InterNodeTransport(std::shared_ptr<c10d::Backend> gloo, std::chrono::milliseconds limit)
      : timeout(limit), gloo_(std::move(gloo)) {}

  // Whether Gloo has this reduction in every version of LibTorch.
  static bool reduces(c10::ScalarType dtype, Op op) {
    constexpr std::array dtypes = {at::kByte, at::kChar,     at::kInt,   at::kLong,
                                   at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
    return op != Op::Average && std::ranges::count(dtypes, dtype) == 1;
  }

  c10d::Backend& gloo() const { return *gloo_; }
  void all_gather(const void* own, void* all, std::size_t bytes) const {
    if (bytes == 0) return;
    at::Tensor input = tensor_at(own, bytes);
    at::Tensor output = tensor_at(all, bytes * gloo_->getSize());
    gloo_->_allgather_base(output, input, {.timeout = timeout})->wait();
  }

  void all_reduce(void* data, std::size_t bytes, c10::ScalarType dtype, Op op) const {
    if (bytes == 0) return;
    std::vector tensors{tensor_at(data, bytes, dtype)};
    gloo_->allreduce(tensors, {.reduceOp = to_c10d(op), .timeout = timeout})->wait();
  }

  void broadcast(void* data, std::size_t bytes, int root) const {
    if (bytes == 0) return;
    std::vector tensors{tensor_at(data, bytes)};
    gloo_->broadcast(tensors, {.rootRank = root, .timeout = timeout})->wait();
  }

  // Whether all gave the same signature, and `so_far` was true on all.
  // Each round doubles the stretch of members behind this one that it has heard of. Gloo's own collectives take a round
  // for each member.
  bool agrees(std::uint64_t signature, bool so_far) const {
    const int size = gloo_->getSize();
    // They own their memory, since a transfer that fails may outlive this call.
    std::vector told{at::empty({2}, at::kLong)};
    std::vector heard{at::empty({2}, at::kLong)};
    auto* own = told[0].mutable_data_ptr<std::int64_t>();
    const auto* other = heard[0].const_data_ptr<std::int64_t>();
    own[0] = static_cast<std::int64_t>(signature);
    own[1] = so_far ? 1 : 0;
    for (int distance = 1; distance < size; distance *= 2) {
      const auto incoming = gloo_->recv(heard, (gloo_->getRank() + size - distance) % size, /*tag=*/0);
      const auto outgoing = gloo_->send(told, (gloo_->getRank() + distance) % size, /*tag=*/0);
      incoming->wait(timeout);
      outgoing->wait(timeout);
      if (other[0] != own[0] || other[1] == 0) own[1] = 0;
    }
    return own[1] == 1;
  }

  std::chrono::milliseconds timeout;

 private:
  static at::Tensor tensor_at(const void* data, std::size_t bytes, at::ScalarType dtype = at::kByte) {
    return at::from_blob(const_cast<void*>(data), {static_cast<std::int64_t>(bytes / c10::elementSize(dtype))}, dtype);
  }

  std::shared_ptr<c10d::Backend> gloo_;
};

}  // namespace idist::detail::shm
