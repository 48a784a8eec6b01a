#include "runtime/training/replicas/state.hpp"

#include <ATen/core/functional.h>

#include <algorithm>
#include <idist/context.hpp>
#include <idist/training/distributed_data_parallel.hpp>
#include <idist/values.hpp>
#include <unordered_set>

#include "runtime/training/parallel/fusion.hpp"
#include "runtime/training/replicas/tensor_set.hpp"

namespace idist::detail {
namespace {

TensorSet& differing_on_purpose() {
  static TensorSet& tensors = *new TensorSet;
  return tensors;
}

std::vector<std::string> describe(const torch::nn::Module& module) {
  std::vector<std::string> lines;
  for (const auto& [name, tensor] : shared_among(module.named_parameters().pairs())) {
    lines.push_back(c10::str(tensor.requires_grad() ? "" : "frozen ", "parameter '", name, "' ", shape_of(tensor)));
    // A bucket holds each gradient in its parameter's memory layout.
    if (!tensor.is_contiguous()) lines.back() += c10::str(" with strides ", tensor.strides());
  }
  for (const auto& [name, tensor] : shared_among(module.named_buffers().pairs())) {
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

std::string some_of(const std::vector<std::string>& names, std::size_t most) {
  std::string text;
  for (std::size_t index = 0; index < std::min(most, names.size()); ++index) {
    text += (index == 0 ? "'" : ", '") + names[index] + "'";
  }
  return names.size() > most ? c10::str(text, " and ", names.size() - most, " more") : text;
}

bool is_allowed_to_differ(const at::Tensor& tensor) { return differing_on_purpose().contains(tensor); }

NamedTensors shared_among(const NamedTensors& tensors) {
  NamedTensors shared = distinct(tensors);
  std::erase_if(shared, [](const auto& each) { return is_allowed_to_differ(each.second); });
  return shared;
}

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
  broadcast_fused(distinct_tensors(shared_among(state_of(module))), src, group);
}

void broadcast_buffers(const torch::nn::Module& module, const Group& group) {
  if (!group.is_member() || group.size() == 1) return;
  broadcast_fused(distinct_tensors(shared_among(module.named_buffers().pairs())), group.ranks().front(), group);
}

}  // namespace idist::detail

void idist::allow_to_differ(const std::vector<at::Tensor>& tensors) { detail::differing_on_purpose().insert(tensors); }
