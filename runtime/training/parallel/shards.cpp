#include "runtime/training/parallel/shards.hpp"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <idist/context.hpp>
#include <numeric>

#include "runtime/training/checkpoint/optimizer_kinds.hpp"
#include "runtime/training/parallel/fusion.hpp"
#include "runtime/training/replicas/replica.hpp"
#include "runtime/training/replicas/tensor_set.hpp"

namespace idist::detail {
namespace {

TensorSet& sharded_parameters() {
  static TensorSet& tensors = *new TensorSet;
  return tensors;
}

// The row at which a parameter is cut, for a cut that lies `elements` after its start. It leaves whole vectors on each
// side, so that the kernels round as they would without it.
std::int64_t row_at(const at::Tensor& parameter, std::int64_t elements) {
  if (elements >= parameter.numel()) return parameter.size(0);
  const std::int64_t width = parameter.numel() / parameter.size(0);
  const std::int64_t unit = 64 / std::gcd<std::int64_t>(64, width);
  return std::max<std::int64_t>(elements, 0) / width / unit * unit;
}

}  // namespace

std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> parameters;
  for (const auto& group : optimizer.param_groups()) {
    parameters.insert(parameters.end(), group.params().begin(), group.params().end());
  }
  return parameters;
}

Shards::Shards(const torch::optim::Optimizer& optimizer, Group group)
    : group_(std::move(group)), pieces_(group_.size()) {
  sharded_parameters().insert(parameters_of(optimizer));
}

bool Shards::is_wanted_for(const at::Tensor& parameter) { return sharded_parameters().contains(parameter); }

void Shards::divide(const std::vector<at::Tensor>& parameters) {
  std::int64_t total = 0, start = 0;
  for (const at::Tensor& parameter : parameters) total += parameter.numel();
  for (const at::Tensor& parameter : parameters) {
    for (int owner = 0; owner < group_.size(); ++owner) {
      const auto cut = [&](int before) { return row_at(parameter, total * before / group_.size() - start); };
      const Piece piece{parameter, {cut(owner), cut(owner + 1) - cut(owner)}};
      if (piece.rows.count > 0) pieces_[owner].push_back(piece);
      if (owner == group_.rank()) own_[parameter.unsafeGetTensorImpl()] = piece;
    }
    start += parameter.numel();
  }
}

void Shards::update(torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> trained, frozen;
  std::unordered_set<const void*> replicated = replicated_parameters(group_);
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    const void* address = parameter.unsafeGetTensorImpl();
    if (own_.contains(address) || replicated.erase(address) == 0 || parameter.dim() == 0 || parameter.numel() == 0)
      continue;
    (parameter.requires_grad() ? trained : frozen).push_back(parameter);
  }
  // Apart, since the frozen ones have no state unless they thaw.
  divide(trained);
  divide(frozen);

  const OptimizerKind& kind = *kind_of(optimizer);
  for (const auto& [address, state] : optimizer.state()) {
    const auto found = own_.find(address);
    if (found == own_.end()) continue;
    const auto [first, count] = found->second.rows;
    for (at::Tensor* tensor : kind.tensors_in(*state)) {
      if (!tensor->defined() || (tensor->size(0) == count && !tensor->is_sparse())) continue;
      *tensor = tensor->to_dense().narrow(0, first, count).clone();
    }
  }
}

std::optional<Rows> Shards::rows_of(const at::Tensor& parameter) const {
  const auto found = own_.find(parameter.unsafeGetTensorImpl());
  return found == own_.end() ? std::nullopt : std::optional(found->second.rows);
}

void Shards::step(torch::optim::Optimizer& optimizer, const std::function<void()>& step) {
  const c10::NoGradGuard no_grad;
  update(optimizer);
  // The step would round otherwise if it were compiled together with the cutting of a state that has been loaded.
  mark_step();
  if (own_.empty()) {
    throw Error(
        "auto_optim can shard only what its group trains as one model; wrap the model with auto_model, and give both "
        "the same group");
  }
  {
    struct Whole {
      at::Tensor parameter, values, gradient;
    };
    std::vector<Whole> wholes;
    const auto put_back = c10::make_scope_exit([&] {
      for (const Whole& whole : wholes) {
        whole.parameter.set_data(whole.values);
        whole.parameter.mutable_grad() = whole.gradient;
      }
    });
    for (const auto& [_, piece] : own_) {
      const auto& [parameter, rows] = piece;
      const at::Tensor gradient = parameter.grad();
      if (!gradient.defined()) continue;
      wholes.push_back({parameter, parameter.variable_data(), gradient});
      parameter.set_data(wholes.back().values.narrow(0, rows.first, rows.count));
      parameter.mutable_grad() = gradient.is_sparse() ? gradient.narrow_copy(0, rows.first, rows.count).to_dense()
                                                      : gradient.narrow(0, rows.first, rows.count);
    }
    step();
  }
  for (int owner = 0; owner < group_.size(); ++owner) {
    std::vector<at::Tensor> updated;
    for (const auto& [parameter, rows] : pieces_[owner]) {
      if (parameter.grad().defined()) updated.push_back(parameter.narrow(0, rows.first, rows.count));
    }
    broadcast_fused(updated, group_.ranks()[owner], group_);
  }
}

}  // namespace idist::detail
