// Collectives that autograd follows. They leave their input unchanged, and all members must run their backward pass.
#pragma once

#include <ATen/core/Tensor.h>

#include <idist/group.hpp>
#include <idist/op.hpp>

#pragma GCC visibility push(default)
namespace idist::differentiable {

// In these three, each rank has a loss of its own, as in data-parallel training, and the gradient is that of their sum.

/// `op` is Op::Sum or Op::Average.
at::Tensor all_reduce(const at::Tensor& tensor, Reduction op = Op::Sum, const Group& group = {});
/// The ranks' tensors may differ in the length of axis 0.
at::Tensor all_gather(const at::Tensor& tensor, const Group& group = {});
at::Tensor reduce_scatter(const at::Tensor& tensor, Reduction op = Op::Sum, const Group& group = {});

// In these three, all ranks compute one and the same loss, as in tensor parallelism, and the gradient is that loss's.

/// Returns the tensor, which is the same on all ranks, for use with this rank's shard of a layer.
at::Tensor copy_to_shards(const at::Tensor& tensor, const Group& group = {});
/// Returns the sum of the shards' results.
at::Tensor reduce_from_shards(const at::Tensor& tensor, const Group& group = {});
/// Returns the shards' results joined along `axis`.
at::Tensor gather_from_shards(const at::Tensor& tensor, std::int64_t axis = -1, const Group& group = {});

}  // namespace idist::differentiable
#pragma GCC visibility pop
