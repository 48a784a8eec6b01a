#include "runtime/training/parallel/fusion.hpp"

#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sparse_coo_tensor.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <idist/collectives.hpp>
#include <numeric>
#include <utility>

#include "runtime/collectives/backend_queries.hpp"

namespace idist::detail {
namespace {

// Bounds the memory that flat copies take.
constexpr std::size_t fusion_bytes = std::size_t{64} << 20;

at::Tensor compressed(const at::Tensor& gradient, Compression compression) {
  if (compression == Compression::None || !gradient.is_floating_point() || gradient.element_size() <= 2) {
    return gradient;
  }
  return gradient.to(compression == Compression::Fp16 ? at::kHalf : at::kBFloat16);
}

at::Tensor sum_sparse(const at::Tensor& gradient, double divisor, const Group& group) {
  const at::Tensor mine = gradient.coalesce();
  const at::Tensor indices = all_gather(mine._indices().t(), group).t();
  const at::Tensor values = all_gather(mine._values().div(divisor), group);
  return at::sparse_coo_tensor(indices, values, gradient.sizes(), gradient.options()).coalesce();
}

// Calls `exchange` with flat copies of the dense tensors, and with each sparse one, and writes back what that returns.
template <class Exchange>
void exchange_fused(const std::vector<at::Tensor>& tensors, const Exchange& exchange) {
  const c10::NoGradGuard no_grad;
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  const std::vector<bool> sparse = c10::fmap(tensors, [](const at::Tensor& tensor) { return tensor.is_sparse(); });

  for (const auto& bucket : assign_buckets(tensors, order, sparse, fusion_bytes, fusion_bytes)) {
    if (sparse[bucket.front()]) {
      tensors[bucket.front()].copy_(exchange(tensors[bucket.front()]));
      continue;
    }
    const auto pieces = c10::fmap(bucket, [&](std::size_t index) { return tensors[index].reshape({-1}); });
    const at::Tensor flat = exchange(at::cat(pieces));
    std::int64_t offset = 0;
    for (const std::size_t index : bucket) {
      const at::Tensor& tensor = tensors[index];
      // variable_data() has a version counter of its own, so graphs that saved the tensor stay valid.
      tensor.variable_data().copy_(flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
      offset += tensor.numel();
    }
  }
}

}  // namespace

Buckets assign_buckets(const std::vector<at::Tensor>& tensors, const std::vector<std::size_t>& order,
                       const std::vector<bool>& alone, std::size_t first_limit_bytes, std::size_t limit_bytes) {
  struct Open {
    std::vector<std::size_t> indices;
    std::size_t bytes = 0;
  };
  Buckets closed;
  std::vector<Open> open;
  for (const std::size_t index : order) {
    const at::Tensor& tensor = tensors[index];
    if (alone[index]) {
      closed.push_back({index});
      continue;
    }
    auto bucket = std::ranges::find_if(open, [&](const Open& candidate) {
      const at::Tensor& member = tensors[candidate.indices.front()];
      return member.dtype() == tensor.dtype() && member.device() == tensor.device();
    });
    if (bucket == open.end()) bucket = open.emplace(open.end());
    bucket->indices.push_back(index);
    bucket->bytes += tensor.nbytes();
    if (bucket->bytes >= (closed.empty() ? first_limit_bytes : limit_bytes)) {
      closed.push_back(std::move(bucket->indices));
      open.erase(bucket);
    }
  }
  for (Open& bucket : open) closed.push_back(std::move(bucket.indices));
  return closed;
}

void broadcast_fused(const std::vector<at::Tensor>& tensors, int src, const Group& group) {
  exchange_fused(tensors, [&](const at::Tensor& flat) { return broadcast(flat, src, group); });
}

void reduce_fused(const std::vector<at::Tensor>& gradients, Op op, Compression compression, const Group& group) {
  const double divisor = op == Op::Average ? group.size() : 1;
  const auto reduce = [&](const at::Tensor& flat) {
    return GradientExchange(flat, divisor, op == Op::Average ? Op::Sum : op, compression, group).finish();
  };
  if (op != Op::Adasum) return exchange_fused(gradients, reduce);
  // Adasum weighs by the angle between gradients, which it takes layer by layer.
  for (const at::Tensor& gradient : gradients) exchange_fused({gradient}, reduce);
}

GradientExchange::GradientExchange(at::Tensor gradient, double divisor, Op op, Compression compression,
                                   const Group& group)
    : gradient_(std::move(gradient)) {
  const c10::NoGradGuard no_grad;
  if (gradient_.is_sparse()) {
    gradient_ = sum_sparse(gradient_, divisor, group);
    return;
  }
  const bool is_plain_average = op == Op::Sum && divisor == group.size() && compression == Compression::None;
  // Such a backend divides as it adds, which saves a pass over the gradient. It adds 16-bit floats in 32 bits.
  if (is_plain_average && reduces_natively(group, gradient_.scalar_type(), Op::Average)) {
    op = Op::Average;
  } else if (divisor != 1) {
    gradient_.div_(divisor);
  }
  sent_ = compressed(gradient_, compression);
  work_ = all_reduce_async(sent_, op, group);
}

at::Tensor GradientExchange::finish() const {
  work_.wait();
  if (sent_.defined() && !sent_.is_same(gradient_)) gradient_.copy_(sent_);
  return gradient_;
}

at::Tensor empty_sparse_gradient(const at::Tensor& parameter) {
  std::vector<std::int64_t> no_rows = parameter.sizes().vec();
  no_rows.front() = 0;
  const auto options = parameter.options();
  return at::sparse_coo_tensor(at::empty({1, 0}, options.dtype(at::kLong)), at::empty(no_rows, options),
                               parameter.sizes(), options.layout(at::kSparse));
}

}  // namespace idist::detail
