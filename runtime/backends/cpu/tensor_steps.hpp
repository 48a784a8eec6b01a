// The steps of c10d's collectives, from tensors of any strides to the plain memory that HostCollectives move. They run
// later, on any thread, so each holds its tensors. The caller has checked that these fit together.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "runtime/backends/direct_path.hpp"

namespace idist::detail::shm {

using TensorSteps = std::function<void(HostCollectives&, const Call&)>;

// In which dtype a reduction is done.
struct Form {
  at::ScalarType dtype;
  Op op;
  int divisor = 1;  // makes a sum of integers their average, cut towards zero as by NCCL
};

// The tensor itself where it can be, and else a copy.
at::Tensor plain(const at::Tensor& tensor);
void put_back(const at::Tensor& target, const at::Tensor& buffer);

// All of `tensors` as one.
TensorSteps all_reduce_steps(const Tensors& tensors, Form form);
TensorSteps sparse_sum_steps(const at::Tensor& tensor, int members);
TensorSteps reduce_steps(const at::Tensor& tensor, Form form, int root, int own);
TensorSteps broadcast_steps(const at::Tensor& tensor, int root, int own);
TensorSteps all_gather_steps(const Tensors& shares, const at::Tensor& input);
// One collective for each entry.
TensorSteps all_gather_into_steps(const Tensors& outputs, const Tensors& inputs);
TensorSteps reduce_scatter_steps(const Tensors& outputs, const Tensors& inputs, const std::vector<Form>& forms);
// Both have an entry for each member, which is undefined if nothing goes that way.
TensorSteps exchange_steps(const Tensors& outgoing, const Tensors& incoming);

}  // namespace idist::detail::shm
