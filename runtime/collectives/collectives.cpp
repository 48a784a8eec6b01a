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

bool are_whole_and_share(const Communicator& group, const at::Tensor& whole, const at::Tensor& share) {
  return group.direct() && is_plain_on_cpu(whole) && is_plain_on_cpu(share) && whole.dtype() == share.dtype() &&
         whole.numel() == share.numel() * group.size();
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
  if (!is_plain_on_cpu(tensor) || !members.reduces_natively(tensor.scalar_type(), op.op())) {
    return all_reduce_async(tensor, op, group).wait();
  }
  void* data = tensor.data_ptr();
  const ReductionBuffers own{data, data, tensor.nbytes(), tensor.scalar_type(), op.op()};
  Call call{.verb = Verb::AllReduce};
  call.with(own.op).of(own.dtype, {tensor.numel()});
  members.run(call, [&](HostCollectives& host) { host.all_reduce(call, own); });
  return tensor;
}

at::Tensor reduce_scatter_into(const at::Tensor& output, const at::Tensor& tensor, Reduction op, const Group& group) {
  Communicator& members = *Access::communicator(group);
  if (!are_whole_and_share(members, tensor, output) || !members.reduces_natively(tensor.scalar_type(), op.op()) ||
      output.is_alias_of(tensor)) {
    return reduce_scatter_into_async(output, tensor, op, group).wait();
  }
  const ReductionBuffers own{tensor.const_data_ptr(), output.data_ptr(), output.nbytes(), tensor.scalar_type(),
                             op.op()};
  Call call{.verb = Verb::ReduceScatter};
  call.with(own.op).of(own.dtype, {tensor.numel()});
  members.run(call, [&](HostCollectives& host) { host.reduce_scatter(call, own); });
  return output;
}

at::Tensor all_gather(const at::Tensor& tensor, const Group& group) { return all_gather_async(tensor, group).wait(); }

at::Tensor all_gather_into(const at::Tensor& output, const at::Tensor& tensor, const Group& group) {
  Communicator& members = *Access::communicator(group);
  if (!are_whole_and_share(members, output, tensor)) return all_gather_into_async(output, tensor, group).wait();
  const void* input = tensor.const_data_ptr();
  void* all = output.data_ptr();
  Call call{.verb = Verb::AllGatherInto};
  call.of(tensor.scalar_type(), {tensor.numel()});
  members.run(call, [&](HostCollectives& host) { host.all_gather(call, input, all, tensor.nbytes()); });
  return output;
}

at::Tensor gather(const at::Tensor& tensor, int dst, const Group& group) {
  return gather_async(tensor, dst, group).wait();
}

at::Tensor scatter(const at::Tensor& tensor, int src, const Group& group) {
  return scatter_async(tensor, src, group).wait();
}

at::Tensor scatter(const std::vector<at::Tensor>& pieces, int src, const Group& group) {
  return scatter_async(pieces, src, group).wait();
}

at::Tensor all_to_all(const at::Tensor& tensor, const Group& group) { return all_to_all_async(tensor, group).wait(); }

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
