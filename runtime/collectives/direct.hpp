// On the shm backend, blocking collectives of plain CPU tensors go straight to its engine: for small ones, the way
// through c10d would take several times as long as the exchange. Both ways take the same steps, so ranks may differ.
#pragma once

#include "runtime/collectives/communicator.hpp"

namespace idist::detail {

// Each returns false, having done nothing, if the call has to take the general way, which also reports bad arguments.
bool all_reduce_directly(Communicator& group, const at::Tensor& tensor, Op op);
bool reduce_scatter_directly(Communicator& group, const at::Tensor& output, const at::Tensor& tensor, Op op);
bool all_gather_directly(Communicator& group, const at::Tensor& output, const at::Tensor& tensor);

// The only way on shm, for any tensor. `root` is a position in the group.
at::Tensor broadcast_directly(Communicator& group, ValueType type, const at::Tensor& tensor, int root);
Work start_direct_broadcast(Communicator& group, ValueType type, const at::Tensor& tensor, int root);

}  // namespace idist::detail
