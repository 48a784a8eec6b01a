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

// The highest of the ranks' numbers at each place.
std::vector<std::uint8_t> highest_of(const std::vector<std::uint8_t>& mine, const Group& group);

struct Combination {
  double weight;  // of this rank's gradients
  double divisor;
  Op op;
  Compression compression;
};

// Reduces gradients that may be dense, sparse or undefined, and otherwise on each rank. One that only some ranks have
// counts as zero on the others. A result is undefined if no rank has `used` that gradient, and is written over this
// rank's own where that has the right form.
std::vector<at::Tensor> reduce_irregular(const std::vector<at::Tensor>& parameters,
                                         const std::vector<at::Tensor>& gradients, const std::vector<bool>& used,
                                         const Combination& how, const Group& group);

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

}  // namespace idist::detail
