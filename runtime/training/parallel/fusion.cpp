#include "runtime/training/parallel/fusion.hpp"

#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sparse_coo_tensor.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <idist/collectives.hpp>
#include <idist/detail/transport.hpp>
#include <idist/error.hpp>
#include <numeric>
#include <utility>

#include "runtime/collectives/backend_queries.hpp"

namespace idist::detail {
namespace {

// Bounds the memory that flat copies take. A tensor of a quarter of this travels by itself, with no copy.
constexpr std::size_t fusion_bytes = std::size_t{4} << 20;

at::Tensor compressed(const at::Tensor& gradient, Compression compression) {
  if (compression == Compression::None || !gradient.is_floating_point() || gradient.element_size() <= 2) {
    return gradient;
  }
  return gradient.to(compression == Compression::Fp16 ? at::kHalf : at::kBFloat16);
}

at::Tensor sum_sparse(const at::Tensor& gradient, double divisor, const Group& group) {
  const at::Tensor mine = gradient.coalesce();
  const at::Tensor indices = all_gather(mine._indices().t(), group).t();
  const at::Tensor values = all_gather(mine._values().div(divisor), group);
  return at::sparse_coo_tensor(indices, values, gradient.sizes(), gradient.options()).coalesce();
}

at::Tensor empty_sparse_gradient(const at::Tensor& parameter, std::int64_t sparse_axes) {
  std::vector<std::int64_t> no_values = parameter.sizes().slice(sparse_axes - 1).vec();
  no_values.front() = 0;
  const auto options = parameter.options();
  return at::sparse_coo_tensor(at::empty({sparse_axes, 0}, options.dtype(at::kLong)), at::empty(no_values, options),
                               parameter.sizes(), options.layout(at::kSparse));
}

// Calls `exchange` with flat copies of the small tensors, and with each other one. It works in place unless the tensor
// is sparse, and returns the result.
template <class Exchange>
void exchange_fused(const std::vector<at::Tensor>& tensors, const Exchange& exchange) {
  const c10::NoGradGuard no_grad;
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  const std::vector<bool> alone = c10::fmap(
      tensors, [](const at::Tensor& tensor) { return tensor.is_sparse() || tensor.nbytes() >= fusion_bytes / 4; });

  for (const auto& bucket : assign_buckets(tensors, order, alone, fusion_bytes, fusion_bytes)) {
    if (const at::Tensor& tensor = tensors[bucket.front()]; alone[bucket.front()]) {
      tensor.is_sparse() ? tensor.copy_(exchange(tensor)) : exchange(tensor.variable_data());
      continue;
    }
    const auto pieces = c10::fmap(bucket, [&](std::size_t index) { return tensors[index].reshape({-1}); });
    const at::Tensor flat = exchange(at::cat(pieces));
    std::int64_t offset = 0;
    for (const std::size_t index : bucket) {
      const at::Tensor& tensor = tensors[index];
      // variable_data() has a version counter of its own, so graphs that saved the tensor stay valid.
      tensor.variable_data().copy_(flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
      offset += tensor.numel();
    }
  }
}

}  // namespace

Buckets assign_buckets(const std::vector<at::Tensor>& tensors, const std::vector<std::size_t>& order,
                       const std::vector<bool>& alone, std::size_t first_limit_bytes, std::size_t limit_bytes) {
  struct Open {
    std::vector<std::size_t> indices;
    std::size_t bytes = 0;
  };
  Buckets closed;
  std::vector<Open> open;
  for (const std::size_t index : order) {
    const at::Tensor& tensor = tensors[index];
    if (alone[index]) {
      closed.push_back({index});
      continue;
    }
    auto bucket = std::ranges::find_if(open, [&](const Open& candidate) {
      const at::Tensor& member = tensors[candidate.indices.front()];
      return member.dtype() == tensor.dtype() && member.device() == tensor.device();
    });
    if (bucket == open.end()) bucket = open.emplace(open.end());
    bucket->indices.push_back(index);
    bucket->bytes += tensor.nbytes();
    if (bucket->bytes >= (closed.empty() ? first_limit_bytes : limit_bytes)) {
      closed.push_back(std::move(bucket->indices));
      open.erase(bucket);
    }
  }
  for (Open& bucket : open) closed.push_back(std::move(bucket.indices));
  return closed;
}

void broadcast_fused(const std::vector<at::Tensor>& tensors, int src, const Group& group) {
  exchange_fused(tensors, [&](const at::Tensor& flat) { return broadcast(flat, src, group); });
}

std::vector<std::uint8_t> highest_of(const std::vector<std::uint8_t>& mine, const Group& group) {
  const at::Tensor highest = all_reduce(copy_of(mine.data(), mine.size(), at::kByte), Op::Max, group);
  return {highest.const_data_ptr<std::uint8_t>(), highest.const_data_ptr<std::uint8_t>() + mine.size()};
}

std::vector<at::Tensor> reduce_irregular(const std::vector<at::Tensor>& parameters,
                                         const std::vector<at::Tensor>& gradients, const std::vector<bool>& used,
                                         const Combination& how, const Group& group) {
  const c10::NoGradGuard no_grad;
  // Between these, a form is the number of sparse axes.
  constexpr std::uint8_t absent = 0, dense = 255;
  std::vector<std::uint8_t> forms(parameters.size(), absent);
  for (std::size_t index = 0; index < forms.size(); ++index) {
    const at::Tensor& gradient = gradients[index];
    if (used[index] && gradient.defined()) forms[index] = gradient.is_sparse() ? gradient.sparse_dim() : dense;
  }
  forms = highest_of(forms, group);

  std::vector<at::Tensor> results(forms.size()), sent;
  for (std::size_t index = 0; index < forms.size(); ++index) {
    const at::Tensor &parameter = parameters[index], &gradient = gradients[index];
    const std::uint8_t form = forms[index];
    if (form == absent) continue;
    if (form != dense && how.op == Op::Adasum) throw Error("Adasum cannot combine sparse gradients");
    at::Tensor& result = results[index];
    if (!gradient.defined()) {
      result = form == dense ? at::zeros_like(parameter) : empty_sparse_gradient(parameter, form);
    } else {
      const bool has_form = gradient.is_sparse() ? gradient.sparse_dim() == form : form == dense;
      result = has_form ? gradient : form == dense ? gradient.to_dense() : gradient.to_dense().to_sparse(form);
    }
    if (how.weight != 1) result.mul_(how.weight);
    sent.push_back(result);
  }
  const auto reduce = [&](const at::Tensor& tensor) {
    return GradientExchange(tensor, how.divisor, how.op, how.compression, group).finish();
  };
  if (how.op != Op::Adasum) {
    exchange_fused(sent, reduce);
  } else {
    // Adasum weighs by the angle between gradients, which it takes layer by layer.
    for (const at::Tensor& gradient : sent) exchange_fused({gradient}, reduce);
  }
  return results;
}

GradientExchange::GradientExchange(at::Tensor gradient, double divisor, Op op, Compression compression,
                                   const Group& group)
    : gradient_(std::move(gradient)) {
  const c10::NoGradGuard no_grad;
  if (gradient_.is_sparse()) {
    gradient_ = sum_sparse(gradient_, divisor, group);
    return;
  }
  const bool is_plain_average = op == Op::Sum && divisor == group.size() && compression == Compression::None;
  // Such a backend divides as it adds, which saves a pass over the gradient. It adds 16-bit floats in 32 bits.
  if (is_plain_average && reduces_natively(group, gradient_.scalar_type(), Op::Average)) {
    op = Op::Average;
  } else if (divisor != 1) {
    gradient_.div_(divisor);
  }
  sent_ = compressed(gradient_, compression);
  work_ = all_reduce_async(sent_, op, group);
}

at::Tensor GradientExchange::finish() const {
  work_.wait();
  if (sent_.defined() && !sent_.is_same(gradient_)) gradient_.copy_(sent_);
  return gradient_;
}

}  // namespace idist::detail
