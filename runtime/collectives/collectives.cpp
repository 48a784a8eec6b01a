// The blocking collectives. Plain CPU tensors take the backend's DirectPath, if it has one, in the same steps as
// through c10d, so the ranks need not all take it. Anything else waits for the async form, which also reports bad
// arguments.
#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>

#include <idist/collectives.hpp>

#include "runtime/backends/plain.hpp"
#include "runtime/collectives/backend_queries.hpp"
#include "runtime/collectives/buffers.hpp"
#include "runtime/collectives/communicator.hpp"

namespace idist {
namespace detail {
namespace {

bool is_reduced_directly(const Communicator& group, const at::Tensor& tensor, Op op) {
  return is_plain_on_cpu(tensor) && group.reduces_natively(tensor.scalar_type(), op);
}

}  // namespace

bool reduces_natively(const Group& group, c10::ScalarType dtype, Op op) {
  return Access::communicator(group)->reduces_natively(dtype, op);
}

bool benefits_from_shared_memory(const Group& group) { return Access::communicator(group)->direct() != nullptr; }

}  // namespace detail

using namespace detail;

at::Tensor all_reduce(const at::Tensor& tensor, Reduction op, const Group& group) {
  Communicator& members = *Access::communicator(group);
  if (!is_reduced_directly(members, tensor, op.op())) return all_reduce_async(tensor, op, group).wait();
  void* data = tensor.data_ptr();
  const ReductionBuffers own{data, data, tensor.nbytes(), tensor.scalar_type(), op.op()};
  Call call{.verb = Verb::AllReduce};
  call.with(own.op).of(own.dtype, {tensor.numel()});
  members.run(call, [&](HostCollectives& host) { host.all_reduce(call, own); });
  return overwritten(tensor);
}

at::Tensor reduce(const at::Tensor& tensor, int dst, Reduction op, const Group& group) {
  Communicator& members = *Access::communicator(group);
  if (!is_reduced_directly(members, tensor, op.op())) return reduce_async(tensor, dst, op, group).wait();
  const int root = members.position_of(dst, "dst");
  void* data = tensor.data_ptr();
  const ReductionBuffers own{data, data, tensor.nbytes(), tensor.scalar_type(), op.op()};
  Call call{.verb = Verb::Reduce, .root = dst};
  call.with(own.op).of(own.dtype, {tensor.numel()});
  members.run(call, [&](HostCollectives& host) { host.reduce(call, own, root); });
  return members.rank() == root ? overwritten(tensor) : tensor;
}

at::Tensor reduce_scatter_into(const at::Tensor& output, const at::Tensor& tensor, Reduction op, const Group& group) {
  Communicator& members = *Access::communicator(group);
  if (!is_reduced_directly(members, tensor, op.op()) || !is_plain_on_cpu(output) || output.dtype() != tensor.dtype() ||
      tensor.numel() != output.numel() * members.size() || output.is_alias_of(tensor)) {
    return reduce_scatter_into_async(output, tensor, op, group).wait();
  }
  const ReductionBuffers own{tensor.const_data_ptr(), output.data_ptr(), output.nbytes(), tensor.scalar_type(),
                             op.op()};
  Call call{.verb = Verb::ReduceScatter};
  call.with(own.op).of(own.dtype, {tensor.numel()});
  members.run(call, [&](HostCollectives& host) { host.reduce_scatter(call, own); });
  return overwritten(output);
}

at::Tensor all_gather(const at::Tensor& tensor, const Group& group) { return all_gather_async(tensor, group).wait(); }

at::Tensor gather(const at::Tensor& tensor, int dst, const Group& group) {
  return gather_async(tensor, dst, group).wait();
}

at::Tensor scatter(const at::Tensor& tensor, int src, const Group& group) {
  return scatter_async(tensor, src, group).wait();
}

at::Tensor scatter(const std::vector<at::Tensor>& pieces, int src, const Group& group) {
  return scatter_async(pieces, src, group).wait();
}

void barrier(const Group& group) {
  Communicator& members = *Access::communicator(group);
  if (!members.is_local()) members.barrier({.verb = Verb::Barrier});
}

std::vector<at::Tensor> broadcast(const std::vector<at::Tensor>& tensors, int src, const Group& group) {
  require_alike(tensors, "broadcast");
  for (std::size_t i = 1; i < tensors.size(); ++i) require_writable(tensors[i], "broadcast");
  const at::Tensor first = broadcast(tensors.front(), src, group).detach();
  for (std::size_t i = 1; group.is_member() && i < tensors.size(); ++i) tensors[i].detach().copy_(first);
  return tensors;
}

std::vector<at::Tensor> all_gather(const std::vector<at::Tensor>& tensors, const Group& group) {
  require_alike(tensors, "all_gather");
  if (!group.is_member()) return tensors;
  Tensors results = c10::fmap(tensors, [&](const at::Tensor& tensor) {
    return (tensor.dim() == 0 ? tensor.view({1}) : tensor).detach().to(tensors.front().device());
  });
  results.front() = all_gather(at::cat(results), group);
  for (std::size_t i = 1; i < tensors.size(); ++i) {
    results[i] = results.front().to(tensors[i].options(), /*non_blocking=*/false, /*copy=*/true);
  }
  return results;
}

}  // namespace idist
