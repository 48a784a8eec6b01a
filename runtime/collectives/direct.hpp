// Blocking collectives of plain CPU tensors, on a backend that has a DirectPath. They take the same steps as they
// would through c10d, so the ranks need not all take this path.
#pragma once

#include "runtime/collectives/communicator.hpp"

namespace idist::detail {

// Each returns false, having done nothing, if the call has to take the general path, which also reports bad arguments.
bool all_reduce_directly(Communicator& group, const at::Tensor& tensor, Op op);
bool reduce_scatter_directly(Communicator& group, const at::Tensor& output, const at::Tensor& tensor, Op op);
bool all_gather_directly(Communicator& group, const at::Tensor& output, const at::Tensor& tensor);

// With a direct path, every broadcast takes it. `root` is a position in the group.
at::Tensor broadcast_directly(Communicator& group, ValueType type, const at::Tensor& tensor, int root);
Work start_direct_broadcast(Communicator& group, ValueType type, const at::Tensor& tensor, int root);

}  // namespace idist::detail
