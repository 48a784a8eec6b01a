// Sending many tensors as a few flat ones.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <idist/group.hpp>
#include <idist/op.hpp>
#include <idist/training/compression.hpp>
#include <idist/work.hpp>
#include <vector>

namespace idist::detail {

using Buckets = std::vector<std::vector<std::size_t>>;

// Groups indices of `tensors`, taken in `order`, by dtype and device. A bucket closes once it reaches its limit, and
// buckets are listed as they close. Those marked `alone` get a bucket each.
Buckets assign_buckets(const std::vector<at::Tensor>& tensors, const std::vector<std::size_t>& order,
                       const std::vector<bool>& alone, std::size_t first_limit_bytes, std::size_t limit_bytes);

// Overwrites `tensors` with those of rank `src`, unseen by autograd.
void broadcast_fused(const std::vector<at::Tensor>& tensors, int src, const Group& group);

// Reduces dense or sparse gradients in place.
void reduce_fused(const std::vector<at::Tensor>& gradients, Op op, Compression compression, const Group& group);

// The reduction of one flat or sparse gradient, divided by `divisor` in such a way that 16 bits cannot overflow. It
// starts on construction.
class GradientExchange {
 public:
  GradientExchange(at::Tensor gradient, double divisor, Op op, Compression compression, const Group& group);
  // Returns the result, which for a dense gradient is in the tensor given.
  at::Tensor finish() const;

 private:
  at::Tensor gradient_;
  at::Tensor sent_;
  Work work_;
};

// What a rank without a gradient for a sparse parameter contributes.
at::Tensor empty_sparse_gradient(const at::Tensor& parameter);

}  // namespace idist::detail
