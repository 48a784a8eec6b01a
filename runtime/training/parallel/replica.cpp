#include "runtime/training/parallel/replica.hpp"

#include <ATen/core/functional.h>

#include <algorithm>
#include <idist/context.hpp>
#include <idist/training/auto_model.hpp>
#include <idist/training/sync_batch_norm.hpp>
#include <idist/values.hpp>
#include <map>
#include <mutex>
#include <unordered_set>

#include "runtime/supervision/warning.hpp"
#include "runtime/training/parallel/fusion.hpp"

namespace idist::detail {
namespace {

// A weak pointer keeps an address from being used again.
std::mutex replicated_mutex;
std::map<const void*, c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> replicated;

std::vector<std::string> describe(const torch::nn::Module& module) {
  std::vector<std::string> lines;
  for (const auto& [name, tensor] : distinct(module.named_parameters().pairs())) {
    lines.push_back(c10::str(tensor.requires_grad() ? "" : "frozen ", "parameter '", name, "' ", shape_of(tensor)));
    // A bucket holds each gradient in its parameter's memory layout.
    if (!tensor.is_contiguous()) lines.back() += c10::str(" with strides ", tensor.strides());
  }
  for (const auto& [name, tensor] : distinct(module.named_buffers().pairs())) {
    lines.push_back(c10::str("buffer '", name, "' ", shape_of(tensor)));
  }
  return lines;
}

std::string first_difference(const std::vector<std::string>& mine, const std::vector<std::string>& theirs, int owner) {
  const auto [here, there] = std::ranges::mismatch(mine, theirs);
  if (here == mine.end() && there == theirs.end()) return {};
  return c10::str("rank ", get_rank(), " has ", here == mine.end() ? "nothing" : *here, " where rank ", owner, " has ",
                  there == theirs.end() ? "nothing" : *there);
}

bool can_be_cloned(const torch::nn::Module& module) try {
  module.clone();
  return true;
} catch (const c10::Error&) {
  return false;
}

}  // namespace

NamedTensors state_of(const torch::nn::Module& module) {
  NamedTensors state = module.named_parameters().pairs();
  for (const auto& buffer : module.named_buffers()) state.push_back(buffer.pair());
  return state;
}

NamedTensors distinct(const NamedTensors& tensors) {
  NamedTensors kept;
  std::unordered_set<const void*> seen;
  for (const auto& entry : tensors) {
    if (seen.insert(entry.second.unsafeGetTensorImpl()).second) kept.push_back(entry);
  }
  return kept;
}

std::vector<at::Tensor> distinct_tensors(const NamedTensors& tensors) {
  return c10::fmap(distinct(tensors), [](const auto& entry) { return entry.second; });
}

std::string shape_of(const at::Tensor& tensor) { return c10::str(tensor.scalar_type(), tensor.sizes()); }

void verify_replicas(const torch::nn::Module& module, const Group& group) {
  const int first = group.ranks().front();
  const std::vector<std::string> mine = describe(module);
  std::vector<std::string> differences =
      all_gather(first_difference(mine, broadcast(mine, first, group), first), group);
  std::erase(differences, "");
  if (differences.empty()) return;
  throw MismatchError(c10::str("the ranks built different models: ", differences.front(), " (", differences.size(),
                               " of ", group.size(), " ranks differ from rank ", first, ")"));
}

void broadcast_state(const torch::nn::Module& module, int src, const Group& group) {
  broadcast_fused(distinct_tensors(state_of(module)), src, group);
  const std::scoped_lock lock(replicated_mutex);
  std::erase_if(replicated, [](const auto& each) { return each.second.expired(); });
  for (const at::Tensor& parameter : module.parameters())
    replicated.try_emplace(parameter.unsafeGetTensorImpl(), parameter.getIntrusivePtr());
}

std::unordered_set<const void*> replicated_parameters() {
  const std::scoped_lock lock(replicated_mutex);
  std::unordered_set<const void*> addresses;
  for (const auto& [address, _] : replicated) addresses.insert(address);
  return addresses;
}

void broadcast_buffers(const torch::nn::Module& module, const Group& group) {
  if (!group.is_member() || group.size() == 1) return;
  broadcast_fused(distinct_tensors(module.named_buffers().pairs()), group.ranks().front(), group);
}

Parallelism prepare_model(torch::nn::Module& module, const ModelOptions& options) {
  const Group& group = options.ddp.group;
  if (options.sync_bn) convert_sync_batchnorm(module, group);
  module.to(device());

  if (group.is_member() && group.size() > 1) {
    if (model_name() != "horovod-dist") return Parallelism::DistributedDataParallel;
    verify_replicas(module, group);
    broadcast_state(module, group.ranks().front(), group);
    return Parallelism::Horovod;
  }
  if (get_world_size() > 1 || device().is_cpu()) return Parallelism::None;
  const std::vector<c10::Device> gpus = visible_gpus();
  if (gpus.size() < 2) return Parallelism::None;
  if (can_be_cloned(module)) return Parallelism::DataParallel;
  warn(c10::str("using 1 of ", gpus.size(), " GPUs, since ", module.name(),
                " is no torch::nn::Cloneable; start one process per GPU to use them all"));
  return Parallelism::None;
}

}  // namespace idist::detail
