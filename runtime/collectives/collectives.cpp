// The collectives that are made of others.
#include <ATen/ops/cat.h>

#include <idist/collectives.hpp>

#include "runtime/collectives/buffers.hpp"
#include "runtime/collectives/direct.hpp"

namespace idist {

at::Tensor all_gather(const at::Tensor& tensor, const Group& group) { return all_gather_async(tensor, group).wait(); }

at::Tensor all_gather_into(const at::Tensor& output, const at::Tensor& tensor, const Group& group) {
  if (detail::all_gather_directly(*detail::Access::communicator(group), output, tensor)) return output;
  return all_gather_into_async(output, tensor, group).wait();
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
  detail::Communicator& members = *detail::Access::communicator(group);
  if (!members.is_local()) members.barrier({.verb = detail::Verb::Barrier});
}

std::vector<at::Tensor> broadcast(const std::vector<at::Tensor>& tensors, int src, const Group& group) {
  detail::require_alike(tensors, "broadcast");
  for (std::size_t i = 1; i < tensors.size(); ++i) detail::require_writable(tensors[i], "broadcast");
  const at::Tensor first = broadcast(tensors.front(), src, group).detach();
  for (std::size_t i = 1; group.is_member() && i < tensors.size(); ++i) tensors[i].detach().copy_(first);
  return tensors;
}

std::vector<at::Tensor> all_gather(const std::vector<at::Tensor>& tensors, const Group& group) {
  detail::require_alike(tensors, "all_gather");
  if (!group.is_member()) return tensors;
  std::vector<at::Tensor> results;
  results.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    results.push_back((tensor.dim() == 0 ? tensor.view({1}) : tensor).detach().to(tensors.front().device()));
  }
  results.front() = all_gather(at::cat(results), group);
  for (std::size_t i = 1; i < tensors.size(); ++i) {
    results[i] = results.front().to(tensors[i].options(), /*non_blocking=*/false, /*copy=*/true);
  }
  return results;
}

}  // namespace idist
