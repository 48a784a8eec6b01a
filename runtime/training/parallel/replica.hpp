// A module's tensors, and making them the same on every rank.
#pragma once

#include <ATen/core/Tensor.h>

#include <idist/group.hpp>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

namespace torch::nn {
class Module;
}

namespace idist::detail {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// Parameters, then buffers, under the names of Python's state_dict.
NamedTensors state_of(const torch::nn::Module& module);

// Leaves out the later names of a tensor that has several.
NamedTensors distinct(const NamedTensors& tensors);
std::vector<at::Tensor> distinct_tensors(const NamedTensors& tensors);

// Such as "Float[10, 784]".
std::string shape_of(const at::Tensor& tensor);

// Throws MismatchError on every rank unless all have the same names, shapes and dtypes.
void verify_replicas(const torch::nn::Module& module, const Group& group);

void broadcast_state(const torch::nn::Module& module, int src, const Group& group);

// The parameters that broadcast_state has made the same on several ranks, each by the address of its TensorImpl.
std::unordered_set<const void*> replicated_parameters();

}  // namespace idist::detail
