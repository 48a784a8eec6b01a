#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>

#include <idist/training/differentiable.hpp>
#include <idist/values.hpp>
#include <numeric>

#include "runtime/collectives/extension.hpp"
#include "runtime/training/data/running_pass.hpp"
#include "runtime/training/parallel/backward_pass.hpp"

namespace idist::differentiable {
namespace {

using Map = std::function<at::Tensor(const at::Tensor&)>;

// A linear map and its transpose, each of which is the other's derivative.
struct LinearMap : torch::CustomClassHolder {
  Map apply, transpose;
  // The ranks whose losses it mixes, if each has its own.
  std::optional<Group> group;
};

struct ApplyLinear : torch::autograd::Function<ApplyLinear> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input, const LinearMap& map) {
    auto transposed = c10::make_intrusive<LinearMap>(map);
    std::swap(transposed->apply, transposed->transpose);
    context->saved_data["transposed"] = c10::IValue::make_capsule(std::move(transposed));
    return map.apply(input);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto map = c10::static_intrusive_pointer_cast<LinearMap>(context->saved_data["transposed"].toCapsule());
    const detail::PurposeScope scope(detail::Purpose::Backward);
    // A rank's gradients are weighed only when they are averaged, so what it gives to others is weighed here. A pass
    // that makes a graph is part of the loss.
    const double weight = map->group && !c10::GradMode::is_enabled() ? detail::RunningPass::weight(*map->group) : 1;
    return {weight == 1 ? apply(gradients[0], *map) : map->apply(gradients[0] * weight) / weight, {}};
  }
};

at::Tensor apply_linear(const at::Tensor& tensor, Map apply, Map transpose, std::optional<Group> group = std::nullopt) {
  if (!tensor.defined()) throw Error("a differentiable collective was given an undefined tensor");
  detail::BackwardPass::may_have_collectives = true;
  LinearMap map;
  map.apply = std::move(apply);
  map.transpose = std::move(transpose);
  map.group = std::move(group);
  return ApplyLinear::apply(tensor, map);
}

at::Tensor copied(const at::Tensor& tensor) { return tensor.clone(at::MemoryFormat::Contiguous); }

Map summing(const Group& group) {
  return [group](const at::Tensor& tensor) { return idist::all_reduce(copied(tensor), group); };
}

Map gathering(const Group& group) {
  return [group](const at::Tensor& tensor) { return idist::all_gather(tensor, group); };
}

at::Tensor scaled(const at::Tensor& sum, Reduction op, const Group& group) {
  return op.op() == Op::Average && group.is_member() ? sum / group.size() : sum;
}

void require_linear(Reduction op) {
  if (op.op() != Op::Sum && op.op() != Op::Average)
    throw Error(c10::str("autograd follows sum and average, not ", op.name()));
}

// Where this rank's rows lie among those of all ranks.
struct Place {
  Place(const at::Tensor& tensor, const Group& group) : count(tensor.size(0)) {
    const std::vector<std::int64_t> counts = idist::all_gather(count, group);
    first = std::reduce(counts.begin(), counts.begin() + std::max(group.rank(), 0));
    is_even = std::ranges::count(counts, count) == std::ssize(counts);
  }
  at::Tensor of(const at::Tensor& all) const { return all.narrow(0, first, count).clone(); }

  std::int64_t count;
  std::int64_t first;
  bool is_even;
};

}  // namespace

at::Tensor all_reduce(const at::Tensor& tensor, Reduction op, const Group& group) {
  require_linear(op);
  return scaled(apply_linear(tensor, summing(group), summing(group), group), op, group);
}

at::Tensor all_gather(const at::Tensor& tensor, const Group& group) {
  const at::Tensor rows = tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor;
  const auto sum_own = [group, place = Place(rows, group)](const at::Tensor& all) {
    return place.is_even ? idist::reduce_scatter(all, group) : place.of(summing(group)(all));
  };
  return apply_linear(rows, gathering(group), sum_own, group);
}

at::Tensor reduce_scatter(const at::Tensor& tensor, Reduction op, const Group& group) {
  require_linear(op);
  const auto sum_own = [group](const at::Tensor& all) { return idist::reduce_scatter(all, group); };
  return scaled(apply_linear(tensor, sum_own, gathering(group), group), op, group);
}

at::Tensor copy_to_shards(const at::Tensor& tensor, const Group& group) {
  return apply_linear(tensor, copied, summing(group));
}

at::Tensor reduce_from_shards(const at::Tensor& tensor, const Group& group) {
  return apply_linear(tensor, summing(group), copied);
}

at::Tensor gather_from_shards(const at::Tensor& tensor, std::int64_t axis, const Group& group) {
  const at::Tensor rows = tensor.movedim(axis, 0);
  const auto own = [place = Place(rows, group)](const at::Tensor& all) { return place.of(all); };
  return apply_linear(rows, gathering(group), own).movedim(0, axis);
}

}  // namespace idist::differentiable
