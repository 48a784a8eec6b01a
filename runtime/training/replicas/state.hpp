// A module's tensors, and making them the same on every rank.
#pragma once

#include <ATen/core/Tensor.h>

#include <idist/group.hpp>
#include <idist/training/detail/tracked.hpp>
#include <string>
#include <vector>

namespace idist::detail {

// Leaves out the later names of a tensor that has several.
NamedTensors distinct(const NamedTensors& tensors);
std::vector<at::Tensor> distinct_tensors(const NamedTensors& tensors);

// Such as "Float[10, 784]".
std::string shape_of(const at::Tensor& tensor);
// Such as "'a', 'b' and 7 more".
std::string some_of(const std::vector<std::string>& names, std::size_t most = 5);

bool is_allowed_to_differ(const at::Tensor& tensor);
// The distinct ones that are not.
NamedTensors shared_among(const NamedTensors& tensors);

// These two leave out what is allowed to differ. The first throws MismatchError on every rank unless all have the same
// names, shapes and dtypes.
void verify_replicas(const torch::nn::Module& module, const Group& group);

void broadcast_state(const torch::nn::Module& module, int src, const Group& group);

}  // namespace idist::detail
