#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <idist/context.hpp>
#include <idist/training/optimizer.hpp>
#include <idist/values.hpp>

#include "runtime/training/checkpoint/archive.hpp"
#include "runtime/training/parallel/fusion.hpp"

namespace idist::detail {
namespace {

enum Gradient : std::uint8_t { Absent, Dense, Sparse };

}  // namespace

GradientCombiner::GradientCombiner(torch::optim::Optimizer& optimizer, OptimOptions options)
    : options_(std::move(options)),
      active_(model_name() == "horovod-dist" && options_.group.is_member() && options_.group.size() > 1) {
  if (options_.op != Op::Average && options_.op != Op::Sum && options_.op != Op::Adasum) {
    throw Error(
        c10::str("auto_optim combines gradients by average, sum or adasum, not ", Reduction(options_.op).name()));
  }
  if (!active_) return;
  const bool first = options_.group.rank() == 0;
  const at::Tensor state =
      broadcast(first ? save_optimizer(optimizer) : at::Tensor(), options_.group.ranks().front(), options_.group);
  if (!first) load_optimizer(optimizer, state);
}

void GradientCombiner::combine(torch::optim::Optimizer& optimizer) {
  if (!active_ || std::exchange(combined_, true)) return;
  std::vector<at::Tensor> parameters;
  for (const auto& group : optimizer.param_groups()) {
    parameters.insert(parameters.end(), group.params().begin(), group.params().end());
  }

  // A parameter that only some ranks used counts as zero on the others. One that none used stays without a gradient.
  const at::Tensor kinds = at::zeros({std::ssize(parameters)}, at::kByte);
  auto* kind = kinds.mutable_data_ptr<std::uint8_t>();
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const at::Tensor& gradient = parameters[index].grad();
    if (gradient.defined()) kind[index] = gradient.is_sparse() ? Sparse : Dense;
  }
  all_reduce(kinds, Op::Max, options_.group);

  std::vector<at::Tensor> gradients;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    if (kind[index] == Absent) continue;
    if (kind[index] == Sparse && options_.op == Op::Adasum) throw Error("Adasum cannot combine sparse gradients");
    const at::Tensor& parameter = parameters[index];
    at::Tensor& gradient = parameter.mutable_grad();
    if (!gradient.defined())
      gradient = kind[index] == Sparse ? empty_sparse_gradient(parameter) : at::zeros_like(parameter);
    gradients.push_back(gradient);
  }
  reduce_fused(gradients, options_.op, options_.compression, options_.group);
}

at::Tensor GradientCombiner::mean_loss(const at::Tensor& loss) const {
  return loss.defined() ? all_reduce(loss.detach().clone(), Op::Average, options_.group) : loss;
}

}  // namespace idist::detail
